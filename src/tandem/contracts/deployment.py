"""Describes a deployment: every choice that the front end makes before a weight is loaded."""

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
    """A card, or the CPU, as the front end knows it without opening it."""

    device: str
    """The device as the user names it: `xpu:1`, `cuda:0` or `cpu`."""
    name: str
    memory_bytes: int
    driver: str = ""
    mask: dict[str, str] = {}
    """Environment variables under which a process sees this card alone, as device 0."""
    free_bytes: int | None = None
    """The memory that other programs leave free. None if the driver does not report this reliably."""

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]


class CheckResult(Struct, frozen=True):
    """The result of one start-up check, as `/status` and `tandem doctor` show it."""

    subject: Component | str
    """What was checked. Text is for subjects that are only shown, such as a link probe or a compiler."""
    passed: bool
    detail: str = ""
    remembered: bool = False
    """Whether the result comes from the record of an earlier start."""

    def as_json(self) -> dict[str, str | bool]:
        """Return the result as `/status` shows it, with the subject as text."""
        return asdict(self) | {"subject": str(self.subject)}


class Transports(Struct, frozen=True):
    """The link between the ranks: which transport carries which exchanges. docs/architecture.md lists them."""

    decode: Transport = "shm"
    """The transport for a decode step's exchanges."""
    host: Transport = "shm"
    """The transport for pipeline messages, overlapped prefills and large exchanges: `shm`, `shm-staged` or `gloo`."""
    overlap: bool = True
    """Whether a prefill exchanges through the host while the card goes on computing."""
    device_setting: str = "default"
    """The entry of `host.env.XCCL_SETTINGS` under which the device link works."""
    in_graphs: bool = False
    """Whether `decode`'s exchanges are captured inside graphs. Otherwise a graph is cut at each exchange."""

    @property
    def link(self) -> str:
        """Return the kind of link, as --link and `/status` name it: `device` (NCCL or XCCL), or `host` for all the
        others.
        """
        return "device" if self.decode == "device" else "host"

    @property
    def segmented(self) -> bool:
        """Return whether a decode step's graphs are cut into segments at each exchange."""
        return not (self.in_graphs or self.decode == "shm-polling")


class LinkMeasurement(Struct, frozen=True):
    """The figures from one probe of a link, as `/status` and `tandem doctor` show them."""

    transport: Transport
    setting: str
    in_graphs: bool
    error: str | None
    """Why the probe failed, or None if it passed."""
    latency_us: float | None
    gigabytes_per_second: float | None
    step_ms: float | None
    """The predicted time of one stream's tensor-parallel decode step with this link."""


class Placement(Struct, frozen=True):
    """One rank's part of the model, and the card and node that the rank runs on."""

    shard: Shard
    card: DeviceInfo
    node: int = 0
    threads: int = 1
    planned_bytes: int = 0
    """The size of the rank's weights and pools together, according to the memory plan."""
    graph_segments: int = 0
    """The most graph segments that the memory plan leaves room for."""
    low_bit_head: bool = False
    """Whether the rank holds an INT4 copy of its part of the output head."""
    may_screen_head: bool = False
    """Whether start-up tries to screen the vocabulary with that copy."""


class Deployment(Struct, frozen=True):
    """Everything that one replica's ranks need to start: the model, its split, the pools' sizes and the link."""

    settings: EngineSettings
    folder: str
    config: ModelConfig
    """The model as it is served. Its `has_mtp` and `vision` may be off even if the checkpoint has those parts."""
    dtype: FloatName
    capacity: Capacity
    placements: tuple[Placement, ...]
    """One placement for each rank, in rank order."""
    reason: str
    """A sentence for the user that says why this layout and this link were chosen."""
    checks: tuple[CheckResult, ...] = ()
    transports: Transports = Transports()
    link_measurements: tuple[LinkMeasurement, ...] = ()
    pipeline_step_ms: float | None = None
    """The predicted time of one stream's decode step as a pipeline, if that was compared with tensor parallel."""
    weight_format: str = ""
    """The weights' format as shown to the user, such as `fp8`, `int4` or `bfloat16`."""
    draft_folder: str | None = None
    """The folder of the draft model that `config.dflash` describes."""
    commit_bytes: int = 0
    """The RAM and VRAM that the replica takes on each machine, which Windows counts against its commit limit."""

    @property
    def tp_size(self) -> int:
        return self.placements[0].shard.tp_size

    @property
    def pp_size(self) -> int:
        return self.placements[0].shard.stages
