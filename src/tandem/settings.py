"""Holds what the user asked for, after every spelling of every flag has been resolved. None means "choose for me"."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tandem.errors import TandemError

FloatName = Literal["float32", "bfloat16", "float16"]
MAX_DRAFTS = 15
_RANGES = {
    "tensor_parallel_size": (1, 1024),
    "pipeline_parallel_size": (1, 1024),
    "data_parallel_size": (1, 1024),
    "num_speculative_tokens": (0, MAX_DRAFTS),
    "max_copy_tokens": (0, MAX_DRAFTS),
    "max_model_len": (2, 2**30),
    "max_num_seqs": (1, 4096),
    "max_num_batched_tokens": (1, 2**30),
    "kv_cache_tokens": (1, 2**36),
    "prefix_snapshots": (0, 2**20),
    "gpu_memory_utilization": (0.001, 1),
    "kv_cache_gb": (1e-9, 2**20),
    "host_cache_gb": (0, 2**20),
    "disk_cache_gb": (1e-9, 2**20),
    "disk_cache_daily_gb": (0, 2**30),
}


@dataclass(frozen=True)
class EngineSettings:
    """What the user has asked of the model, the cards and the caches. Every worker gets a copy."""

    model: str
    """A folder, a GGUF file, or a name on the Hugging Face hub."""
    revision: str | None = None
    load_format: Literal["auto", "dummy"] = "auto"
    quantization: Literal["fp8", "int8", "int4"] | None = None
    """Applied while loading to 16-bit and 8-bit weights, and to dummy weights whatever their config says."""
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    language_model_only: bool = False
    mmproj: str | None = None
    """The file with a GGUF model's vision tower. None looks beside the model."""
    mtp_file: str | None = None
    """The file with a GGUF model's MTP head. None looks in the model's file, and then beside it."""

    devices: tuple[str, ...] | None = None
    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    data_parallel_size: int = 1
    layer_partition: tuple[int, ...] | None = None
    link: Literal["auto", "device", "host", "shm-polling", "shm", "shm-staged", "gloo"] = "auto"
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501

    dtype: FloatName | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    state_dtype: FloatName = "float32"
    fp8_activations: bool = True
    """Lets steps of over 64 rows round activations to FP8 on cards with FP8 arithmetic."""
    kernels: Literal["auto", "reference"] = "auto"
    enforce_eager: bool = False
    screen_head: bool | None = None
    """Whether to screen the vocabulary with a low-bit output head. None does so on cards, if it fits and is faster."""

    max_model_len: int | None = None
    allow_long_max_model_len: bool = False
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_queued_requests: int = 1024
    gpu_memory_utilization: float = 0.9
    kv_cache_tokens: int | None = None
    kv_cache_gb: float | None = None
    enable_prefix_caching: bool = True
    prefix_snapshots: int | None = None
    host_cache_gb: float = 0.0
    disk_cache: str | None = None
    disk_cache_gb: float = 100.0
    disk_cache_daily_gb: float = 150.0

    num_speculative_tokens: int | None = None
    """None follows load and acceptance; 0 turns the drafter off."""
    draft_model: str | None = None
    """A DFlash2 model, which drafts in place of the MTP head: a folder, or a name on the hub."""
    draft_revision: str | None = None
    draft_quantization: Literal["none", "fp8", "int8", "int4"] | None = None
    """Applied while loading to its 16-bit projections. None is int8 on cards, and none on the CPU."""
    max_copy_tokens: int | None = None
    """The longest draft copied from the context. None turns copying on unless the draft depth is fixed."""

    step_timeout: float | None = None
    canary_interval: float = 60.0
    """Seconds between canary runs; 0 turns them off."""
    idle_timeout: float = 0.0
    """Seconds without a request after which the workers end; 0 is never."""
    enable_sleep_mode: bool = False

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise TandemError(f"--{name.replace('_', '-')} is {value}; it must be from {least:,} to {most:,}.")

    @property
    def wants_mtp(self) -> bool:
        return self.num_speculative_tokens != 0 and self.draft_model is None


@dataclass(frozen=True)
class ServerSettings:
    """What the user has asked of the HTTP server. Workers never see these settings."""

    host: str = "127.0.0.1"
    port: int = 8000
    served_model_names: tuple[str, ...] = ()
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    protect_metrics: bool = False
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()

    tokenizer: str | None = None
    chat_template: str | None = None
    """A file's path, or the template's text."""
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    model_presets: tuple[tuple[str, dict[str, Any]], ...] = ()
    """Further names for the model, each with its defaults for requests."""
    seed: int | None = None
    """Seeds the generator that picks a seed for requests that bring none."""
    force_include_usage: bool = False
    heartbeat_seconds: float = 10.0
    """The longest that a stream stays silent."""
    guided_tools: bool = False
    """Holds every tool call to its schema, as `strict` does."""

    allowed_media_domains: tuple[str, ...] = ()
    allowed_local_media_path: str | None = None
    max_images: int = 64
    max_image_pixels: int = 64_000_000
    request_memory_gb: float = 0.875
    """For the bodies, tokens and images of all requests together, and the caches of those."""

    log_requests: bool = True
    launch_arguments: tuple[str, ...] = ()
    """The command line without its secrets, for `/status` and the reports made from it."""

    def __post_init__(self) -> None:
        names = [name for name, _ in self.model_presets]
        for name in names:
            if names.count(name) > 1:
                raise TandemError(f"--model-preset gives the name {name!r} twice. Merge the two, or rename one.")
