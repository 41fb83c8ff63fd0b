"""Every choice that is made before a weight is loaded."""

from msgspec import Struct

from tandem.contracts.model_config import ModelConfig
from tandem.contracts.shard import Shard
from tandem.contracts.step import Capacity
from tandem.settings import EngineSettings, FloatName


class DeviceInfo(Struct, frozen=True):
    device: str
    """As the user names it: `xpu:1`, `cuda:0` or `cpu`."""
    name: str
    memory_bytes: int
    driver: str = ""
    mask: dict[str, str] = {}
    """Environment variables under which a process sees this card alone, as device 0."""
    free_bytes: int | None = None
    """What other programs have left, where the driver's word on that can be trusted."""

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]


class CheckResult(Struct, frozen=True):
    """One start-up check, as `/status` and `tandem doctor` show it."""

    subject: str
    passed: bool
    detail: str = ""
    remembered: bool = False


class Placement(Struct, frozen=True):
    shard: Shard
    card: DeviceInfo
    node: int = 0
    threads: int = 1
    planned_bytes: int = 0
    """Weights and pools together, as the memory plan expects them."""


class Deployment(Struct, frozen=True):
    settings: EngineSettings
    folder: str
    config: ModelConfig
    """`has_mtp` and `vision` say what is served, which may be less than the checkpoint holds."""
    dtype: FloatName
    capacity: Capacity
    placements: tuple[Placement, ...]
    """By rank."""
    link: str
    """What carries tensor-parallel sums: `device` (NCCL or XCCL), `host` (gloo), or `none` with one rank."""
    link_in_graphs: bool
    """The device link may be captured inside graphs; otherwise graphs break around each exchange."""
    reason: str
    """Why this layout and link, in a sentence."""
    checks: tuple[CheckResult, ...] = ()

    @property
    def tp_size(self) -> int:
        return self.placements[0].shard.tp_size

    @property
    def pp_size(self) -> int:
        return self.placements[0].shard.stages
