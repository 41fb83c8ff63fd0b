"""Names the entries of the disk cache.

A name contains a hash of everything that the state depends on: the code, the model, the cache salt and all tokens so
far. So an entry from another version, another model or another prompt is never found.

`128-<own>-<parent>.kv` is the page that ends at token 128, and `128-<own>-<parent>.state` is the snapshot at that
token. A page's parent is the page before it, and a snapshot's parent is its last page.
"""

import hashlib
import re
from array import array
from typing import NamedTuple

import msgspec

from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import TEMPORARY_SUFFIX, VERSION
from tandem.contracts.messages import Ready
from tandem.contracts.pools import PoolLayout
from tandem.contracts.step import PAGE_TOKENS
from tandem.host.probe_cache import software_versions

FILE_NAME = re.compile(
    r"(?P<entry>\d+-[0-9a-f]{32}-[0-9a-f]{32}\.(?:kv|state))"
    rf"\.(?P<rank>\d+)(?P<temporary>{re.escape(TEMPORARY_SUFFIX)})?"
)


def pool_layouts(deployment: Deployment) -> list[PoolLayout]:
    config, settings = deployment.config, deployment.settings
    return [PoolLayout(config, settings, placement.shard, deployment.dtype) for placement in deployment.placements]


def model_digest(deployment: Deployment, ready_messages: list[Ready]) -> str:
    """Return a hash of the software, the weights and the settings that cached state depends on.

    An upgrade may fix a kernel that computed wrongly, so any change of the code counts. The choice among the kernels
    and the links is left out, because each has passed its self-test and changes at most the rounding.
    """
    ranks = [
        (layout.shard, layout.page(), layout.snapshot(), ready.source_hash, [checksum for _, checksum in ready.weights])
        for layout, ready in zip(pool_layouts(deployment), ready_messages, strict=True)
    ]
    settings = deployment.settings
    facts = (VERSION, software_versions(), deployment.config, deployment.dtype, settings.fp8_activations, ranks)
    return _hash("", msgspec.json.encode(facts))


class EntryNames:
    """The names of the entries for one sequence's tokens. The sequence may still grow."""

    def __init__(self, model: str, salt: str, keys: "array[int]") -> None:
        self.salt, self.keys = salt, keys
        self._digests = [_hash(model, salt.encode("utf-8", "surrogatepass"))]
        """Item n is the digest of the first n whole pages. The list grows as longer prefixes are named."""

    def page(self, end: int) -> str:
        """Return the name of the page that ends at token `end`. The page may be partly filled."""
        parent, own = self._page_digests(end)
        return f"{end}-{own}-{parent}.kv"

    def pages(self, length: int) -> list[str]:
        """Return the names of the pages that hold the first `length` tokens."""
        return [self.page(min(start + PAGE_TOKENS, length)) for start in range(0, length, PAGE_TOKENS)]

    def snapshot(self, end: int) -> str:
        """Return the name of the snapshot taken after `end` tokens."""
        _, page = self._page_digests(end)
        return f"{end}-{_hash(page, b'state')}-{page}.state"

    def _page_digests(self, end: int) -> tuple[str, str]:
        """Return (the parent's digest, the page's own digest) for the page that ends at token `end`."""
        digests = self._digests
        whole, rest = divmod(end, PAGE_TOKENS)
        for index in range(len(digests) - 1, whole):
            digests.append(_hash(digests[index], self.keys[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS].tobytes()))
        if not rest:
            return digests[whole - 1], digests[whole]
        return digests[whole], _hash(digests[whole], self.keys[end - rest : end].tobytes())


class ParsedEntry(NamedTuple):
    """The parts of an entry's name."""

    end: int
    is_snapshot: bool
    digest: str
    parent: str


def parse_entry(entry: str) -> ParsedEntry:
    end, own, parent, kind = re.split("[-.]", entry)
    return ParsedEntry(end=int(end), is_snapshot=kind == "state", digest=own, parent=parent)


def _hash(parent: str, data: bytes) -> str:
    return hashlib.sha256(parent.encode() + data).hexdigest()[:32]
