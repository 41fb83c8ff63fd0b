"""Hides the differences between CUDA, XPU and the CPU from a rank. A rank sees only its own card, as device 0."""

import mmap
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tandem.device import level_zero

_PORTABLE_AND_MAPPED = 3


class Accelerator:
    """A rank's device, with the calls that differ between CUDA, XPU and the CPU."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.is_card = kind != "cpu"
        self.device = torch.device(kind, 0) if self.is_card else torch.device("cpu")
        self.module: Any = getattr(torch, kind)
        self._registered: list[mmap.mmap] = []
        if self.is_card:
            self.module.set_device(0)
        if kind == "xpu":  # or oneDNN's GEMMs differ in their last bits from run to run, and the canary would object
            torch.backends.mkldnn.deterministic = True  # type: ignore[assignment]

    @property
    def collective_backend(self) -> str:
        return {"cuda": "nccl", "xpu": "xccl"}.get(self.kind, "gloo")

    @property
    def replays_before_renewal(self) -> int | None:
        """Return after how many replays a graph is instantiated again, or None for never.

        An XPU graph leaks command-list space at every replay.
        """
        return 1000 if self.kind == "xpu" else None

    @property
    def skips_timing(self) -> bool:
        """Return whether kernels keep their order untimed.

        On NVIDIA that order is known, so a benchmark could only make a wrong choice.
        """
        return self.kind == "cuda"

    def new_graph(self) -> Any:
        """Return an empty graph, or None on a device that has no graphs."""
        if self.kind == "cuda":
            return torch.cuda.CUDAGraph()
        if self.kind == "xpu" and hasattr(torch.xpu, "XPUGraph"):
            return torch.xpu.XPUGraph(keep_graph=True)
        return None

    def begin_capture(self, graph: Any, pool: Any) -> None:
        # NCCL's watchdog thread polls events, which would spoil a capture in CUDA's default mode.
        options = {"capture_error_mode": "thread_local"} if self.kind == "cuda" else {}
        graph.capture_begin(pool=pool, **options)

    def synchronize(self) -> None:
        if self.is_card:
            self.module.synchronize()

    def synchronize_stream(self) -> None:
        """Waits for the current stream alone. On XPU, waiting for the device means asking 96 queues."""
        if self.is_card:
            self.module.current_stream().synchronize()

    def run_tiny_kernel(self) -> None:
        """Give the card the least work that its driver counts as use."""
        torch.ones(1, device=self.device).add_(1)
        self.synchronize_stream()

    def register(self, memory: mmap.mmap) -> None:
        """Let the card's copy engines and kernels reach this host memory, at the same address, from now on."""
        self._registered.append(memory)
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        if self.kind == "cuda":
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, len(memory), _PORTABLE_AND_MAPPED))
        elif self.kind == "xpu":
            torch.zeros(1, device=self.device)  # torch must have opened the driver in its own way first
            level_zero.import_host_memory(address, len(memory))

    def record_event(self) -> Callable[[], None]:
        """Return a function that waits, on any thread, for the work queued so far."""
        if not self.is_card:
            return lambda: None
        event = self.module.Event()
        event.record()
        return event.synchronize

    def pinned_empty(self, shape: tuple[int, ...] | torch.Size, dtype: torch.dtype) -> Tensor:
        """Host memory that copies to and from the card without waiting. Torch reuses it only once they are done."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.is_card)

    def pinned(self, host: Tensor) -> Tensor:
        return self.pinned_empty(host.shape, host.dtype).copy_(host) if self.is_card else host

    def upload(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.pinned(torch.as_tensor(values, dtype=dtype)).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Start copying a tensor to the host, and return the copy.

        The copy is complete after the next `record_event`.
        """
        return self.pinned_empty(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    def reserved_bytes(self) -> int:
        return self.module.memory_reserved() if self.is_card else 0

    def release_cache(self) -> None:
        if self.is_card:
            self.module.empty_cache()

    def seconds(self, work: Callable[[], object], repeats: int = 5) -> float:
        """Return the card's best time for `work`, after a warm-up."""
        work()
        best = float("inf")
        for _ in range(repeats):
            self.synchronize()
            began = time.perf_counter()
            work()
            self.synchronize()
            best = min(best, time.perf_counter() - began)
        return best
