"""One isolated rank of a link probe. It uses the server's own parallel groups and graphs.

Every rank can work out what every other one sends, so each checks its results without trusting any link. The values
are small integers, whose sums are exact in every float type.
"""

import time
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from tandem.contracts.messages import Rendezvous
from tandem.contracts.shard import Range, Shard
from tandem.device.accelerator import Accelerator
from tandem.device.communicators import open_store
from tandem.device.graphs import GraphCapturer
from tandem.device.parallel import init_parallel_groups
from tandem.host.isolated import Report, job_main
from tandem.kernels.selftest.compare import WrongResultError
from tandem.placement.link_probe import LinkResult, LinkTestRank

DECODE_ROWS = (1, 4, 64)
PREFILL_ROWS = (67, 2048)
ROUNDS = 4
BURST = 32
"""Exchanges queued with no wait between them, as in a step. Faults of ordering show only then."""


class Tester:
    def __init__(self, arguments: LinkTestRank) -> None:
        test, none = arguments.test, Range(0, 0)
        stage, tp_rank = divmod(arguments.rank, test.tp_size)
        self.shard = Shard(
            stage, 1, tp_rank, test.tp_size, none, none, none, none, none, none, none, mtp=False, vision=False
        )
        self.accelerator = Accelerator(arguments.kind)
        self.capturer = GraphCapturer(self.accelerator)
        store = open_store(Rendezvous(file=arguments.rendezvous_file), arguments.rank, arguments.ranks)
        self.groups = init_parallel_groups(
            self.shard, self.accelerator, self.capturer, store, "127.0.0.1", test.link, test.graphs
        )
        self._width, self._dtype = test.hidden_size, getattr(torch, test.dtype)
        self._random = torch.Generator().manual_seed(stage)

    def check_eagerly(self, rows: int) -> None:
        # GEMMs hand over float32 partial sums as well as ones in the activations' type.
        for dtype in dict.fromkeys((self._dtype, torch.float32)):
            Collectives(self, rows, dtype).check()

    def check_in_graphs(self) -> None:
        if not self.capturer.available:
            raise WrongResultError("this PyTorch has no graphs for the card")
        graphs = []
        for rows, dtype in zip(DECODE_ROWS, (torch.float32, self._dtype, torch.float32), strict=True):
            collectives = Collectives(self, rows, dtype)
            collectives.check()
            graphs.append((collectives, self.capturer.capture(collectives.run)))
        # A replayed collective has been known to spoil the eager ones after it, and the other way round.
        for turn in range(ROUNDS):
            for collectives, graph in graphs:
                collectives.check(graph.replay)
                self.check_eagerly(collectives.rows)
            self.check_eagerly(PREFILL_ROWS[turn % len(PREFILL_ROWS)])
        if period := self.accelerator.replays_before_renewal:  # The exchanges must outlive their graph's renewal.
            collectives, graph = graphs[0]
            for _ in range(period):
                graph.replay()
            collectives.check(graph.replay)

    def measure(self, graphs: bool) -> LinkResult:
        decode, prefill = self.zeros(DECODE_ROWS[1], self._dtype), self.zeros(PREFILL_ROWS[-1], self._dtype)

        def burst() -> None:
            for _ in range(BURST):
                self.groups.all_reduce(decode[0])

        burst()
        latency = self._seconds(self.capturer.capture(burst).replay if graphs else burst) / BURST
        rate = prefill.nbytes / self._seconds(lambda: self.groups.all_reduce(prefill[0]))
        return LinkResult(latency_us=latency * 1e6, gigabytes_per_second=rate / 1e9)

    def zeros(self, rows: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros((1, rows, self._width), dtype=dtype, device=self.accelerator.device)

    def fresh_values(self, rows: int) -> Tensor:
        """What each rank of the stage sends next: int16 [ranks, rows, width], the same on all of them."""
        bound = max(2, 128 // self.shard.tp_size)  # bfloat16 holds every integer up to 256.
        shape = (self.shard.tp_size, rows, self._width)
        return torch.randint(-bound, bound, shape, generator=self._random, dtype=torch.int16)

    def _seconds(self, work: Callable[[], object]) -> float:
        return max(self.accelerator.seconds(work, repeats=3), time.get_clock_info("perf_counter").resolution)


class Collectives:
    """A run of sums and a gather between fixed tensors, so that a graph can hold it."""

    def __init__(self, rank: Tester, rows: int, dtype: torch.dtype) -> None:
        self.rows = rows
        self._rank = rank
        self._mine = rank.zeros(rows, dtype)
        self._sums = rank.zeros(rows, dtype).repeat(BURST if rows <= DECODE_ROWS[-1] else 2, 1, 1)
        self._gathered = rank.zeros(rows, dtype).repeat(1, 1, rank.shard.tp_size)

    def run(self) -> None:
        for index, kept in enumerate(self._sums):
            kept.copy_(self._rank.groups.all_reduce(self._mine[0].roll(index, -1)).sum(0))
        self._gathered.copy_(self._rank.groups.all_gather(self._mine[0]))

    def check(self, replay: Callable[[], None] | None = None) -> None:
        values = self._rank.fresh_values(self.rows)
        self._mine[0].copy_(values[self._rank.shard.tp_rank].to(self._mine.dtype))
        (replay or self.run)()
        total = values.sum(0, dtype=torch.int16)
        sums = torch.stack([total.roll(index, -1) for index in range(len(self._sums))])
        gathered = values.transpose(0, 1).flatten(1)[None]
        for name, got, expected in (("all-reduce", self._sums, sums), ("all-gather", self._gathered, gathered)):
            if wrong := int((got.cpu() != expected).sum()):
                how = "a replayed" if replay else "an eager"
                raise WrongResultError(f"{how} {name} of {self.rows} rows gave {wrong} wrong values")


def try_link(raw_arguments: object, report: Report) -> None:
    arguments = msgspec.convert(raw_arguments, LinkTestRank)
    report("connecting")
    rank = Tester(arguments)
    try:
        if arguments.test.graphs:
            report("alternating graph and eager exchanges")
            rank.check_in_graphs()
        else:
            for rows in (*DECODE_ROWS, *PREFILL_ROWS):
                report(f"exchanging {rows} rows")
                for _ in range(ROUNDS):
                    rank.check_eagerly(rows)
    except WrongResultError as error:
        report(msgspec.to_builtins(LinkResult(str(error))))
        raise
    report("timing exchanges")
    report(msgspec.to_builtins(rank.measure(arguments.test.graphs)))
    rank.groups.all_max([0.0])  # No rank leaves while another still waits for its data.


if __name__ == "__main__":
    job_main(try_link)
