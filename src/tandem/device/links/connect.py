"""Opens the links that the front end has chosen. Where one will not open on any rank, all step down together."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tandem.contracts.components import POLLING_LINK, REGISTERED_MEMORY, SHARED_MEMORY, Feature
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

_STAGED_PART_BYTES = 4 << 20


@dataclass
class Connector:
    shard: Shard
    accelerator: Accelerator
    capturer: GraphCapturer
    store: Store
    address: str
    """This machine's, as the other ranks reach it."""
    prefill_bytes: int
    """The most that a prefill exchanges at once."""
    timeout: float
    checks: list[CheckResult] = field(default_factory=list)
    """What did not open."""
    transport: Transport | None = None
    """What carries a decode step's exchanges, once connected."""

    def connect(self, wanted: Transports, capturable: bool) -> ParallelGroups:
        """`capturable`: the device link may be captured in graphs."""
        shard = self.shard
        stage = Rendezvous(self.store, f"stage {shard.stage}", shard.tp_rank, shard.tp_size)
        pipeline = self._pipeline(wanted.host) if shard.stages > 1 else None
        if shard.tp_size == 1:
            return ParallelGroups(shard, self.accelerator, pipeline=pipeline)
        link: Link
        if wanted.decode == "device":
            host = self._host_link(stage, wanted.host)[0] if wanted.overlap else None
            link, self.transport = (
                DeviceLink(self.accelerator, self.capturer, stage, self.address, capturable),
                "device",
            )
            return ParallelGroups(shard, self.accelerator, stage, link, host, pipeline)
        host, mailbox = self._host_link(stage, wanted.host)
        link = host
        if wanted.decode == "shm-polling" and mailbox:
            link = self._polling_link(stage, mailbox, host) or host
        return ParallelGroups(shard, self.accelerator, stage, link, host if wanted.overlap else None, pipeline)

    @property
    def _policy(self) -> WaitPolicy:
        # A card's rank has a core to spare, and on Windows the shortest sleep can outlast a layer.
        return WaitPolicy(self.timeout, 0.1 if self.accelerator.is_card else 0.002)

    def _host_link(self, stage: Rendezvous, wanted: Transport) -> tuple[HostLink, Mailbox | None]:
        def open_mailbox(memory: mmap.mmap, slots: int, part_bytes: int) -> Mailbox:
            return Mailbox(memory, stage.rank, stage.size, slots, part_bytes, self._policy)

        memory = None if wanted == "gloo" else self._share(stage, Mailbox.size(stage.size, 2, _STAGED_PART_BYTES))
        if memory is None:
            self.transport = "gloo"
            return HostLink(self.accelerator, self.capturer, Gloo(stage, self.address), stage.size, None), None
        mailbox, dma, part_bytes = (
            open_mailbox(memory, 2, _STAGED_PART_BYTES),
            None,
            -(-self.prefill_bytes // 4096) * 4096,
        )
        if wanted == "shm" and (memory := self._registered(stage, Mailbox.size(stage.size, DMA_SLOTS, part_bytes))):
            dma = open_mailbox(memory, DMA_SLOTS, part_bytes)
        self.transport = "shm" if dma else "shm-staged"
        return HostLink(self.accelerator, self.capturer, mailbox, stage.size, dma), mailbox

    def _polling_link(self, stage: Rendezvous, mailbox: Mailbox, fallback: HostLink) -> Link | None:
        links: list[Link] = []
        tunings = []
        if not self._together(
            stage, POLLING_LINK, lambda: tunings.append(backends.triton_tuning(self.accelerator.kind))
        ):
            return None
        from tandem.device.links.polling import PollingLink  # needs Triton

        if (memory := self._registered(stage, PollingLink.size(stage.size))) is None:
            return None
        build = partial(PollingLink, self.accelerator, self.capturer, tunings[0], memory, stage.rank, stage.size)
        if not self._together(stage, POLLING_LINK, lambda: links.append(build(mailbox.barrier, fallback))):
            return None
        self.transport = "shm-polling"
        return links[0]

    def _pipeline(self, wanted: Transport) -> Pipeline:
        shard = self.shard
        lane = Rendezvous(self.store, f"lane {shard.tp_rank}", shard.stage, shard.stages)
        pipes: list[Pipe] = []
        while wanted != "gloo" and len(pipes) < shard.stages - 1 and (memory := self._share(lane, Pipe.SIZE)):
            pipes.append(Pipe(memory, WaitPolicy(self.timeout * shard.stages, self._policy.spin_seconds)))
        if len(pipes) < shard.stages - 1:
            gloo, self.transport = Gloo(lane, self.address), "gloo"
            return Pipeline(gloo.send, gloo.receive)
        self.transport = "shm-staged"
        return Pipeline(
            None if shard.is_last else pipes[shard.stage].send,
            None if shard.is_first else pipes[shard.stage - 1].receive,
        )

    def _share(self, group: Rendezvous, size: int) -> mmap.mmap | None:
        try:
            return share(group, size)
        except SharedMemoryError as error:
            self.checks.append(CheckResult(SHARED_MEMORY, False, str(error)))
            return None

    def _registered(self, group: Rendezvous, size: int) -> mmap.mmap | None:
        if (memory := self._share(group, size)) is None:
            return None
        registered = self._together(group, REGISTERED_MEMORY, partial(self.accelerator.register, memory))
        return memory if registered else None

    def _together(self, group: Rendezvous, subject: Feature, work: Callable[[], object]) -> bool:
        """Whether `work` succeeded on every rank."""
        error = None
        try:
            work()
        except Exception as failure:
            error = describe(failure)
        if errors := list(filter(None, group.all_gather(error))):
            self.checks.append(CheckResult(subject, False, errors[0]))
        return not errors
