"""Every choice that is made before a weight is loaded."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from tandem.contracts.components import Component
from tandem.contracts.model_config import ModelConfig
from tandem.contracts.shard import Shard
from tandem.contracts.step import Capacity
from tandem.settings import EngineSettings, FloatName

Transport = Literal["device", "shm-polling", "shm", "shm-staged", "gloo"]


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

    subject: Component | str
    """What was checked. Text is for subjects that are only shown, such as a link probe or a compiler."""
    passed: bool
    detail: str = ""
    remembered: bool = False

    def as_json(self) -> dict[str, str | bool]:
        """Return the result as `/status` shows it, with the subject as text."""
        return asdict(self) | {"subject": str(self.subject)}


class Transports(Struct, frozen=True):
    """How ranks exchange tensors. docs/architecture.md describes each transport."""

    decode: Transport = "shm"
    host: Transport = "shm"
    """`shm`, `shm-staged` or `gloo`: for pipeline messages, overlapped prefill, and whatever `decode` leaves to it."""
    overlap: bool = True
    """A prefill exchanges through the host, behind its compute."""
    device_setting: str = "default"
    """Which of `host.env.XCCL_SETTINGS` the device link works under."""


class LinkMeasurement(Struct, frozen=True):
    """One probe's figures, as `/status` and `tandem doctor` show them."""

    transport: Transport
    setting: str
    in_graphs: bool
    trouble: str | None
    latency_us: float | None
    gigabytes_per_second: float | None
    step_ms: float | None
    """Predicted for one stream's tensor-parallel decode step with this link."""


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
    """`device` (NCCL or XCCL), `host` (through host memory), or `none` with one rank. `transports` has the rest."""
    link_in_graphs: bool
    """Exchanges are captured inside graphs; otherwise graphs break around each one."""
    reason: str
    """Why this layout and link, in a sentence."""
    checks: tuple[CheckResult, ...] = ()
    transports: Transports = Transports()
    link_measurements: tuple[LinkMeasurement, ...] = ()
    pipeline_step_ms: float | None = None
    """Predicted for one stream's decode step as a pipeline, where that was weighed against tensor parallel."""
    weight_format: str = ""
    """For people: `fp8`, `int4`, `bfloat16`."""
    draft_folder: str | None = None
    """Of `config.dflash`."""

    @property
    def tp_size(self) -> int:
        return self.placements[0].shard.tp_size

    @property
    def pp_size(self) -> int:
        return self.placements[0].shard.stages
