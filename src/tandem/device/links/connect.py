"""Opens the links that the front end has chosen.

If a transport cannot be opened on some rank, all ranks fall back to the next transport together: from `shm-polling` to
`shm`, then to `shm-staged`, then to `gloo`.
"""

import math
import mmap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from tandem.contracts.components import POLLING_LINK, REGISTERED_MEMORY, SHARED_MEMORY, Component, Feature
from tandem.contracts.deployment import CheckResult, Transport, Transports
from tandem.contracts.shard import Shard
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.links.distributed import DeviceLink, Gloo
from tandem.device.links.host import DMA_SLOTS, HostLink
from tandem.device.links.link import Link
from tandem.device.parallel import ParallelGroups, Pipeline
from tandem.host.mailbox import Mailbox, Pipe, WaitPolicy
from tandem.host.rendezvous import Rendezvous, Store
from tandem.host.shared_memory import SharedMemoryError, share
from tandem.kernels import backends
from tandem.kernels.selftest.compare import describe

T = TypeVar("T")

_STAGED_SLOTS = 2
_STAGED_PART_BYTES = 4 << 20
_MEMORY_PAGE_BYTES = 4096


@dataclass
class Connector:
    """Opens one rank's links to the other ranks. All ranks must call `connect` at the same time."""

    shard: Shard
    accelerator: Accelerator
    capturer: GraphCapturer
    store: Store
    address: str
    """This machine's address, as the other ranks reach it."""
    prefill_bytes: int
    """The size of a rank's part in the largest exchange of a prefill."""
    timeout: float
    disabled: Mapping[Component, str] = field(default_factory=dict)
    """The components that the front end has disabled, each with the reason."""
    checks: list[CheckResult] = field(default_factory=list)
    """A failed check for each thing that could not be opened."""
    transport: Transport | None = None
    """The transport that carries a decode step's exchanges. `connect` sets it."""

    def connect(self, wanted: Transports) -> ParallelGroups:
        """Open the tensor-parallel link inside this rank's stage, and the pipeline to the neighbouring stages."""
        shard = self.shard
        stage = Rendezvous(self.store, f"stage {shard.stage}", shard.tp_rank, shard.tp_size)
        pipeline = self._pipeline(wanted.host) if shard.stages > 1 else None
        if shard.tp_size == 1:
            return ParallelGroups(shard, self.accelerator, pipeline=pipeline)
        link: Link
        if wanted.decode == "device":
            host = self._host_link(stage, wanted.host)[0] if wanted.overlap else None
            link = DeviceLink(self.accelerator, self.capturer, stage, self.address, capturable=wanted.in_graphs)
            self.transport = "device"
            return ParallelGroups(shard, self.accelerator, stage, link, host, pipeline)
        host, mailbox = self._host_link(stage, wanted.host)
        link = host
        if wanted.decode == "shm-polling" and mailbox:
            link = self._polling_link(stage, mailbox, host) or host
        return ParallelGroups(shard, self.accelerator, stage, link, host if wanted.overlap else None, pipeline)

    @property
    def _wait_policy(self) -> WaitPolicy:
        # A card's rank spins for longer. It has a free core, and on Windows even a short sleep can outlast a layer.
        return WaitPolicy(self.timeout, 0.1 if self.accelerator.is_card else 0.002)

    def _host_link(self, stage: Rendezvous, wanted: Transport) -> tuple[HostLink, Mailbox | None]:
        """Open the link on which the CPU waits. Also returns the link's mailbox, or None if the link uses gloo."""

        def open_mailbox(memory: mmap.mmap, slots: int, part_bytes: int) -> Mailbox:
            return Mailbox(memory, stage.rank, stage.size, slots, part_bytes, self._wait_policy)

        staged_bytes = Mailbox.size(stage.size, _STAGED_SLOTS, _STAGED_PART_BYTES)
        memory = None if wanted == "gloo" else self._share(stage, staged_bytes)
        if memory is None:
            self.transport = "gloo"
            return HostLink(self.accelerator, self.capturer, Gloo(stage, self.address), stage.size, dma=None), None
        mailbox = open_mailbox(memory, _STAGED_SLOTS, _STAGED_PART_BYTES)
        dma = None
        if wanted == "shm":
            part_bytes = math.ceil(self.prefill_bytes / _MEMORY_PAGE_BYTES) * _MEMORY_PAGE_BYTES
            if registered := self._share_and_register(stage, Mailbox.size(stage.size, DMA_SLOTS, part_bytes)):
                dma = open_mailbox(registered, DMA_SLOTS, part_bytes)
        self.transport = "shm" if dma else "shm-staged"
        return HostLink(self.accelerator, self.capturer, mailbox, stage.size, dma), mailbox

    def _polling_link(self, stage: Rendezvous, mailbox: Mailbox, fallback: HostLink) -> Link | None:
        """Open the link on which the card waits, or return None if some rank cannot."""
        if reason := self.disabled.get(POLLING_LINK):
            self.checks.append(CheckResult(POLLING_LINK, False, reason))
            return None
        tuning = self._on_every_rank(stage, POLLING_LINK, partial(backends.triton_tuning, self.accelerator.kind))
        if tuning is None:
            return None
        from tandem.device.links.polling import PollingLink  # Imported late, because it needs Triton.

        if (memory := self._share_and_register(stage, PollingLink.size(stage.size))) is None:
            return None
        build = partial(PollingLink, self.accelerator, self.capturer, tuning, memory, stage.rank, stage.size)
        link = self._on_every_rank(stage, POLLING_LINK, partial(build, mailbox.barrier, fallback))
        if link is not None:
            self.transport = "shm-polling"
        return link

    def _pipeline(self, wanted: Transport) -> Pipeline:
        """Connect the ranks that have this tensor-parallel rank in each stage, by shared memory or else by gloo."""
        shard = self.shard
        lane = Rendezvous(self.store, f"lane {shard.tp_rank}", shard.stage, shard.stages)
        pipes: list[Pipe] = []
        if wanted != "gloo":
            for _ in range(shard.stages - 1):
                if (memory := self._share(lane, Pipe.SIZE)) is None:
                    break
                pipes.append(Pipe(memory, WaitPolicy(self.timeout * shard.stages, self._wait_policy.spin_seconds)))
        if len(pipes) < shard.stages - 1:
            gloo = Gloo(lane, self.address)
            self.transport = "gloo"
            return Pipeline(gloo.send, gloo.receive)
        self.transport = "shm-staged"
        return Pipeline(
            None if shard.is_last else pipes[shard.stage].send,
            None if shard.is_first else pipes[shard.stage - 1].receive,
        )

    def _share(self, group: Rendezvous, size: int) -> mmap.mmap | None:
        """Map memory that all ranks of the group share, or return None if that fails."""
        try:
            return share(group, size)
        except SharedMemoryError as error:
            self.checks.append(CheckResult(SHARED_MEMORY, False, str(error)))
            return None

    def _share_and_register(self, group: Rendezvous, size: int) -> mmap.mmap | None:
        """Map shared memory and register it with every rank's driver, or return None if that fails."""
        if (memory := self._share(group, size)) is None:
            return None

        def register() -> mmap.mmap:
            self.accelerator.register(memory)
            return memory

        return self._on_every_rank(group, REGISTERED_MEMORY, register)

    def _on_every_rank(self, group: Rendezvous, subject: Feature, work: Callable[[], T]) -> T | None:
        """Run `work` and return its result. If `work` raised on any rank, record the error and return None."""
        result, error = None, None
        try:
            result = work()
        except Exception as failure:
            error = describe(failure)
        if errors := list(filter(None, group.all_gather(error))):
            self.checks.append(CheckResult(subject, False, errors[0]))
            return None
        return result
