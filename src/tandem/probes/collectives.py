"""Runs one rank of a link probe in an isolated process, with the server's own links and graphs.

Every rank can work out what every other one sends, so each checks its results without trusting any link. The values
are small integers, whose sums are exact in every float type, and they change with every exchange.
"""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from tandem.contracts.deployment import Transports
from tandem.contracts.shard import Range, Shard
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.links.connect import Connector
from tandem.host.isolated import Report, job_main
from tandem.host.rendezvous import FolderStore
from tandem.kernels.selftest.compare import WrongResultError
from tandem.model.context import wire_dtype
from tandem.placement.link_probe import TIMEOUT_SECONDS, LinkResult, LinkTestRank
from tandem.probes.bandwidth import read_bandwidth

DECODE_ROWS = (1, 4, 64)
PREFILL_ROWS = (67, 2048)
MICROBATCHES, MICROBATCH_ROWS = 4, 512
LOGITS_BYTES = 1 << 20
"""About one rank's logits in a step with three drafts."""
ROUNDS = 4
BURST = 32
"""Exchanges queued with no wait between them, as in a step. Faults of ordering show only then."""
REPLAYS = 64


class Tester:
    """One rank's side of a link's test, in a process that may crash without harm."""

    def __init__(self, arguments: LinkTestRank) -> None:
        test, none = arguments.test, Range(0, 0)
        stage, tp_rank = divmod(arguments.rank, test.tp_size)
        self.shard = Shard(
            stage, 1, tp_rank, test.tp_size, none, none, none, none, none, none, none, mtp=False, vision=False
        )
        self.accelerator = Accelerator(arguments.kind)
        self.capturer = GraphCapturer(self.accelerator)
        dtype = getattr(torch, test.dtype)
        self._width, self._dtypes = test.hidden_size, (wire_dtype(dtype), dtype)
        self._random = torch.Generator().manual_seed(stage)
        connector = Connector(
            self.shard, self.accelerator, self.capturer, FolderStore(Path(arguments.folder)), "127.0.0.1",
            MICROBATCH_ROWS * self._width * dtype.itemsize, TIMEOUT_SECONDS,
        )  # fmt: skip
        host = "shm" if test.link == "shm-polling" else test.link
        self.groups = connector.connect(
            Transports(test.link, host, overlap=test.link != "device", in_graphs=test.graphs)
        )
        if connector.checks:
            raise WrongResultError(f"{connector.checks[0].subject} is not available ({connector.checks[0].detail})")

    def check_eagerly(self, rows: int) -> None:
        for dtype in dict.fromkeys(self._dtypes):
            Collectives(self, rows, dtype).check()

    def check_overlapped(self) -> None:
        values = [self.fresh_values(MICROBATCH_ROWS) for _ in range(3 * MICROBATCHES)]
        sums = self._overlapped([self._on_device(one[self.shard.tp_rank]) for one in values])
        if wrong := sum(int((got.cpu() != one.sum(0)).sum()) for got, one in zip(sums, values, strict=True)):
            raise WrongResultError(f"overlapped all-reduces gave {wrong} wrong values")

    def check_in_graphs(self) -> None:
        if not self.capturer.available:
            raise WrongResultError("this PyTorch has no graphs for the card")
        graphs = []
        for rows, dtype in zip(DECODE_ROWS, (*self._dtypes, self._dtypes[0]), strict=True):
            collectives = Collectives(self, rows, dtype)
            collectives.check()
            graphs.append((collectives, self.capturer.capture(collectives.run)))
        # A replayed collective has been known to spoil the eager ones after it, and the other way round.
        for turn in range(ROUNDS):
            for collectives, graph in graphs:
                collectives.check(graph.replay)
                self.check_eagerly(collectives.rows)
            self.check_eagerly(PREFILL_ROWS[turn % len(PREFILL_ROWS)])
        collectives, graph = graphs[1]
        for _ in range(REPLAYS if self.accelerator.is_card else 0):
            collectives.check(graph.replay)
        if period := self.accelerator.replays_before_renewal:  # The exchanges must outlive their graph's renewal.
            collectives, graph = graphs[0]
            for _ in range(period):
                graph.replay()
            collectives.check(graph.replay)

    def measure(self, graphs: bool) -> LinkResult:
        dtype, groups = self._dtypes[0], self.groups
        decode, prefill = self.zeros(DECODE_ROWS[1], dtype), [self.zeros(MICROBATCH_ROWS, dtype)] * 4 * MICROBATCHES
        logits = decode.new_zeros((1, LOGITS_BYTES // dtype.itemsize))

        def microseconds(exchange: Callable[[], object], count: int) -> float:
            def burst() -> None:
                for _ in range(count):
                    exchange()

            burst()
            return 1e6 * self._seconds(self.capturer.capture(burst).replay if graphs else burst) / count

        def exchange_prefill() -> object:
            return self._overlapped(prefill) if groups.overlaps else [groups.all_reduce(x) for x in prefill]

        return LinkResult(
            latency_us=microseconds(lambda: groups.all_reduce(decode).sum(0), BURST),
            gather_us=microseconds(lambda: groups.all_gather(logits), 2),
            gigabytes_per_second=sum(x.nbytes for x in prefill) / self._seconds(exchange_prefill) / 1e9,
            memory_gigabytes_per_second=read_bandwidth(self.accelerator) / 1e9,
        )

    def zeros(self, rows: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros((rows, self._width), dtype=dtype, device=self.accelerator.device)

    def fresh_values(self, rows: int) -> Tensor:
        """Return what each rank of the stage sends next, as int16 [ranks, rows, width].

        All ranks compute the same values.
        """
        bound = max(2, 128 // self.shard.tp_size)  # bfloat16 holds every integer up to 256.
        shape = (self.shard.tp_size, rows, self._width)
        return torch.randint(-bound, bound, shape, generator=self._random, dtype=torch.int16)

    def _on_device(self, values: Tensor) -> Tensor:
        return values.to(self._dtypes[0]).to(self.accelerator.device)

    def _overlapped(self, tensors: list[Tensor]) -> list[Tensor]:
        sums, pending = [], deque[Callable[[], Tensor]]()
        for x in tensors:
            if len(pending) == MICROBATCHES:
                sums.append(pending.popleft()().sum(0))
            pending.append(self.groups.start_all_reduce(x))
        return sums + [result().sum(0) for result in pending]

    def _seconds(self, work: Callable[[], object]) -> float:
        return max(self.accelerator.seconds(work, repeats=3), time.get_clock_info("perf_counter").resolution)


class Collectives:
    """A run of sums and a gather between fixed tensors, so that a graph can hold it."""

    def __init__(self, tester: Tester, rows: int, dtype: torch.dtype) -> None:
        self.rows = rows
        self._tester = tester
        self._mine = tester.zeros(rows, dtype)
        self._sums = self._mine.repeat(BURST if rows <= DECODE_ROWS[-1] else 2, 1, 1)
        self._gathered = self._mine.repeat(1, tester.shard.tp_size)

    def run(self) -> None:
        for index, kept in enumerate(self._sums):
            kept.copy_(self._tester.groups.all_reduce(self._mine.roll(index, -1)).sum(0))
        self._gathered.copy_(self._tester.groups.all_gather(self._mine))

    def check(self, replay: Callable[[], None] | None = None) -> None:
        values = self._tester.fresh_values(self.rows)
        self._mine.copy_(values[self._tester.shard.tp_rank].to(self._mine.dtype))
        (replay or self.run)()
        total = values.sum(0, dtype=torch.int16)
        sums = torch.stack([total.roll(index, -1) for index in range(len(self._sums))])
        gathered = values.transpose(0, 1).flatten(1)
        for name, got, expected in (("all-reduce", self._sums, sums), ("all-gather", self._gathered, gathered)):
            wrong = int((got.cpu() != expected).sum())
            self._tester.groups.check()
            if wrong:
                how = "a replayed" if replay else "an eager"
                raise WrongResultError(f"{how} {name} of {self.rows} rows gave {wrong} wrong values")


def try_link(raw_arguments: object, report: Report) -> None:
    arguments = msgspec.convert(raw_arguments, LinkTestRank)
    report("connecting")
    try:
        tester = Tester(arguments)
        if arguments.test.graphs:
            report("alternating graph and eager exchanges")
            tester.check_in_graphs()
        else:
            for rows in (*DECODE_ROWS, *PREFILL_ROWS):
                report(f"exchanging {rows} rows")
                for _ in range(ROUNDS):
                    tester.check_eagerly(rows)
        if tester.groups.overlaps:
            report("overlapping exchanges")
            tester.check_overlapped()
    except WrongResultError as error:
        report(msgspec.to_builtins(LinkResult(str(error))))
        raise
    report("timing exchanges")
    report(msgspec.to_builtins(tester.measure(arguments.test.graphs)))
    tester.groups.all_max([0.0])  # No rank leaves while another still waits for its data.


if __name__ == "__main__":
    job_main(try_link)
