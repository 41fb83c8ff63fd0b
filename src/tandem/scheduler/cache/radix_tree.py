"""Finds cached pages by their tokens, in a radix tree.

The tree has one root for each cache salt, and one node for each cached page. The path from a root to a node spells a
prefix. Tokens are compared by their 64-bit keys: a text token's key is its id, and an image token's key depends on the
image's pixels.
"""

import bisect
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tandem.contracts.step import PAGE_TOKENS

_KEY_BYTES = 8


def common_length(first: "array[int] | bytes", second: "array[int] | bytes") -> int:
    """Return how many leading keys two sequences of keys have in common."""
    left, right = np.frombuffer(first, np.int64), np.frombuffer(second, np.int64)
    count = min(len(left), len(right))
    differs = left[:count] != right[:count]
    return int(differs.argmax()) if differs.any() else count


@dataclass(eq=False, slots=True)
class Node:
    """One cached page, which holds the tokens from `start` to `end`. A partly filled page is always a leaf."""

    parent: "Node | None"
    """None for a root, and for a node that has been cut from the tree."""
    key: bytes
    """The keys of the page's tokens. For a root, the cache salt."""
    start: int = 0
    end: int = 0
    page: int = -1
    """The page's index on the card, or in host memory if `on_host`. It is -1 until the cache assigns a page."""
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
        """Return the child that shares the most leading tokens with `key`, and the number of those tokens.

        That child is next to `key` in sorted order, so only two children need comparing.
        """
        index = bisect.bisect_left(self.sorted_keys, key)
        neighbours = self.sorted_keys[max(index - 1, 0) : index + 1]
        shared, nearest = max(((common_length(key, other), other) for other in neighbours), default=(0, b""))
        return (self.children[nearest] if shared else None), shared


@dataclass(frozen=True)
class Match:
    """The result of walking down the tree with `keys[:limit]`."""

    keys: "array[int]"
    limit: int
    path: list[Node]
    """The root, followed by the node of every whole page that matches."""
    nearest: Node | None
    """The child of the path's last node that matches in part, if there is one."""
    length: int
    """The number of matching tokens, including those in `nearest`."""

    def passes_through(self, node: Node) -> bool:
        """Return whether all tokens up to the node's end are a prefix of the matched keys."""
        depth = node.start // PAGE_TOKENS
        if node.end > self.limit or depth >= len(self.path) or node.parent is not self.path[depth]:
            return False
        return node.key == self.keys[node.start : node.end].tobytes()


class PrefixTree:
    """The tree's structure. `PrefixCache` manages the pages that the nodes refer to."""

    def __init__(self) -> None:
        self._roots: dict[bytes, Node] = {}

    def match(self, salt: str, keys: "array[int]", limit: int) -> Match:
        """Find the longest prefix of `keys[:limit]` that the tree holds."""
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
        """Return whether the tree holds `keys[:length]`, and no longer prefix that continues it."""
        match = self.match(salt, keys, length)
        node = match.path[-1]
        key = keys[node.end : length].tobytes()
        index = bisect.bisect_right(node.sorted_keys, key)
        # In sorted order, a key that continues `key` comes directly after it.
        continues = index < len(node.sorted_keys) and node.sorted_keys[index].startswith(key)
        return match.length == length and not continues

    def extend(self, salt: str, keys: "array[int]", length: int) -> list[Node]:
        """Return the nodes of `keys[:length]`, and create the missing ones. A new node has no page yet."""
        root_key = _root_key(salt)
        node = self._roots.setdefault(root_key, Node(None, root_key))
        nodes = []
        for start in range(0, length, PAGE_TOKENS):
            key = keys[start : min(start + PAGE_TOKENS, length)].tobytes()
            node = node.children.get(key) or node.add_child(key)
            nodes.append(node)
        return nodes

    def first_pages(self) -> list[Node]:
        """Return the children of every root."""
        return [node for root in self._roots.values() for node in root.children.values()]

    def cut(self, node: Node) -> Iterator[Node]:
        """Remove a node and all nodes below it, and yield each removed node."""
        parent = node.parent
        assert parent is not None
        del parent.children[node.key]
        del parent.sorted_keys[bisect.bisect_left(parent.sorted_keys, node.key)]
        if parent.parent is None and not parent.children:
            del self._roots[parent.key]
        stack = [node]
        while stack:
            node = stack.pop()
            stack += node.children.values()
            node.parent = None
            node.children.clear()
            yield node


def _root_key(salt: str) -> bytes:
    return salt.encode("utf-8", "surrogatepass")
