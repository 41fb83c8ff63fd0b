"""The prefix tree: one node for each cached page, under one root for each cache salt."""

import bisect
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tandem.contracts.step import PAGE_TOKENS

_KEY_BYTES = 8


def common_length(first: "array[int] | bytes", second: "array[int] | bytes") -> int:
    """How many leading keys are the same."""
    left, right = np.frombuffer(first, np.int64), np.frombuffer(second, np.int64)
    count = min(len(left), len(right))
    differs = left[:count] != right[:count]
    return int(differs.argmax()) if differs.any() else count


@dataclass(eq=False, slots=True)
class Node:
    """The tokens `start` to `end`. One that holds less than a page is always a leaf."""

    parent: "Node | None"
    key: bytes
    start: int = 0
    end: int = 0
    page: int = -1
    on_host: bool = False
    children: dict[bytes, "Node"] = field(default_factory=dict)
    sorted_keys: list[bytes] = field(default_factory=list)

    @property
    def partial(self) -> bool:
        return self.end % PAGE_TOKENS != 0

    def add_child(self, key: bytes) -> "Node":
        child = self.children[key] = Node(self, key, self.end, self.end + len(key) // _KEY_BYTES)
        bisect.insort(self.sorted_keys, key)
        return child

    def nearest_child(self, key: bytes) -> "tuple[Node | None, int]":
        """The child that shares the most leading tokens with `key`, and how many. It is a neighbour in key order."""
        index = bisect.bisect_left(self.sorted_keys, key)
        neighbours = self.sorted_keys[max(index - 1, 0) : index + 1]
        shared, nearest = max(((common_length(key, other), other) for other in neighbours), default=(0, b""))
        return (self.children[nearest] if shared else None), shared


@dataclass(frozen=True)
class Match:
    keys: "array[int]"
    limit: int
    path: list[Node]
    """The root, then every whole page that matches."""
    nearest: Node | None
    """The page after those, if it matches in part."""
    length: int

    def passes_through(self, node: Node) -> bool:
        depth = node.start // PAGE_TOKENS
        if node.end > self.limit or depth >= len(self.path) or node.parent is not self.path[depth]:
            return False
        return node.key == self.keys[node.start : node.end].tobytes()


class PrefixTree:
    def __init__(self) -> None:
        self._roots: dict[bytes, Node] = {}

    def match(self, salt: str, keys: "array[int]", limit: int) -> Match:
        """How much of keys[:limit] the tree holds."""
        path = [self._roots.get(_root_key(salt)) or Node(None, b"")]
        while True:
            node = path[-1]
            key = keys[node.end : min(node.end + PAGE_TOKENS, limit)].tobytes()
            child = node.children.get(key)
            if child is None or child.partial:
                nearest, shared = node.nearest_child(key)
                return Match(keys, limit, path, nearest, node.end + shared)
            path.append(child)

    def ends_at(self, salt: str, keys: "array[int]", length: int) -> bool:
        """Whether the tree holds keys[:length], and nothing that goes on from there."""
        match = self.match(salt, keys, length)
        node = match.path[-1]
        key = keys[node.end : length].tobytes()
        index = bisect.bisect_right(node.sorted_keys, key)
        return match.length == length and not any(
            other.startswith(key) for other in node.sorted_keys[index : index + 1]
        )

    def extend(self, salt: str, keys: "array[int]", length: int) -> list[Node]:
        """The nodes of keys[:length]. Those that are new have no page yet."""
        root_key = _root_key(salt)
        node = self._roots.setdefault(root_key, Node(None, root_key))
        nodes = []
        for start in range(0, length, PAGE_TOKENS):
            key = keys[start : min(start + PAGE_TOKENS, length)].tobytes()
            node = node.children.get(key) or node.add_child(key)
            nodes.append(node)
        return nodes

    def cut(self, node: Node) -> Iterator[Node]:
        """Remove a node and everything under it, yielding each."""
        parent = node.parent
        assert parent is not None
        del parent.children[node.key]
        del parent.sorted_keys[bisect.bisect_left(parent.sorted_keys, node.key)]
        if parent.parent is None and not parent.children:
            del self._roots[parent.key]
        doomed = [node]
        while doomed:
            node = doomed.pop()
            doomed += node.children.values()
            node.parent = None
            node.children.clear()
            yield node


def _root_key(salt: str) -> bytes:
    return salt.encode("utf-8", "surrogatepass")
