"""What entries are called. A name is a hash of everything that the state depends on, so a foreign one is never found.

`128-<own>-<parent>.kv` is the page that ends at token 128, and `128-<own>-<parent>.state` the snapshot there. A page's
parent is the page before it, and a snapshot's is its last page.
"""

import hashlib
import re
from array import array

import msgspec

from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import DRAFT_SUFFIX, VERSION
from tandem.contracts.messages import Ready
from tandem.contracts.pools import PoolLayout
from tandem.contracts.step import PAGE_TOKENS

FILE_NAME = re.compile(rf"(\d+-[0-9a-f]{{32}}-[0-9a-f]{{32}}\.(?:kv|state))\.\d+({re.escape(DRAFT_SUFFIX)})?")


def pool_layouts(deployment: Deployment) -> list[PoolLayout]:
    config, settings = deployment.config, deployment.settings
    return [PoolLayout(config, settings, placement.shard, deployment.dtype) for placement in deployment.placements]


def model_digest(deployment: Deployment, readies: list[Ready]) -> str:
    """Tandem's version, the kernels and the link are left out: they change at most the rounding."""
    ranks = [
        (layout.shard, layout.page(), layout.snapshot(), [checksum for _, checksum in ready.weights])
        for layout, ready in zip(pool_layouts(deployment), readies, strict=True)
    ]
    facts = (VERSION, deployment.config, deployment.dtype, deployment.settings.fp8_activations, ranks)
    return _hash("", msgspec.json.encode(facts))


class EntryNames:
    """Of one sequence's tokens, which may still grow."""

    def __init__(self, model: str, salt: str, keys: "array[int]") -> None:
        self.salt, self.keys = salt, keys
        self._digests = [_hash(model, salt.encode("utf-8", "surrogatepass"))]

    def page(self, end: int) -> str:
        parent, own = self._link(end)
        return f"{end}-{own}-{parent}.kv"

    def pages(self, length: int) -> list[str]:
        return [self.page(min(start + PAGE_TOKENS, length)) for start in range(0, length, PAGE_TOKENS)]

    def snapshot(self, end: int) -> str:
        _, page = self._link(end)
        return f"{end}-{_hash(page, b'state')}-{page}.state"

    def _link(self, end: int) -> tuple[str, str]:
        digests, (whole, rest) = self._digests, divmod(end, PAGE_TOKENS)
        for index in range(len(digests) - 1, whole):
            digests.append(_hash(digests[index], self.keys[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS].tobytes()))
        if not rest:
            return digests[whole - 1], digests[whole]
        return digests[whole], _hash(digests[whole], self.keys[end - rest : end].tobytes())


def parse(entry: str) -> tuple[int, bool, str, str]:
    """Its end, whether it is a snapshot, its own digest and its parent's."""
    end, own, parent, kind = re.split("[-.]", entry)
    return int(end), kind == "state", own, parent


def _hash(parent: str, data: bytes) -> str:
    return hashlib.sha256(parent.encode() + data).hexdigest()[:32]
