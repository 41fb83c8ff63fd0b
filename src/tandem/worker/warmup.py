"""Running every kind of step once before serving, so that nothing compiles later, and checking the graphs."""

import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tandem.contracts.components import GRAPHS, PREFILL_GRAPHS
from tandem.contracts.deployment import CheckResult
from tandem.contracts.messages import Progress
from tandem.contracts.request import Sampling
from tandem.contracts.step import (
    PAGE_TOKENS,
    Admission,
    CacheCopy,
    Capacity,
    Chunk,
    CopyKind,
    Decode,
    PageTableUpdate,
    pages_for,
)
from tandem.device.graphs import GraphCapturer
from tandem.device.parallel import ParallelGroups
from tandem.kernels.gemm import SKINNY_ROWS
from tandem.kernels.selftest.compare import WrongResultError, describe, relative_error, tolerance
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.model_runner import ModelRunner
from tandem.worker.prefill_graph import PrefillGraph

_PADDING_TOLERANCE = 0.1
"""Padding can change a library GEMM's order of summing, and with it how activations round to FP8, in every layer."""


class Warmup:
    """Uses slots and pages freely, since nobody owns them yet. Each stage warms up alone, on made-up input."""

    def __init__(
        self, runner: ModelRunner, groups: ParallelGroups, capacity: Capacity, report: Callable[[Progress], None]
    ) -> None:
        self._runner = runner
        self._groups = groups
        self._capacity = capacity
        self._report = report
        self._config = runner.model.context.config

    def prefill(self) -> None:
        """The largest chunk too, so that a lack of memory shows now."""
        runner, largest = self._runner, min(self._capacity.max_chunk_tokens, self._capacity.max_model_len - 1)
        self._admit(1)
        runner.state.map_pages([PageTableUpdate(0, 0, [0] * pages_for(largest))])
        for length in sorted({min(length, largest) for length in (16, SKINNY_ROWS + 1, largest)}):
            self._report(Progress("warming up prefill"))
            chunks = [Chunk(0, 0, [0] * length, logprobs=1 if length <= SKINNY_ROWS + 1 else None)]
            message = None if runner.shard.is_first else self._noise(runner.prefill.message_shape(chunks))
            hidden = runner.prefill.run(chunks, message)
            if runner.shard.is_last:
                runner.prefill.outputs(chunks, hidden)
            runner.accelerator.synchronize()
        if self._capacity.snapshots:
            for kind in (CopyKind.SAVE, CopyKind.RESTORE):
                runner.cache_transfer.run(CacheCopy(kind, 0, 0, largest))

    def decode(self, capturer: GraphCapturer | None) -> CheckResult | None:
        """With a capturer, capture every shape and hold its replay to eager; any failure leaves the rank eager."""
        decode_runner, check = self._runner.decode, None
        for done, batch in enumerate(decode_runner.batches):
            self._report(Progress("warming up decode", done, len(decode_runner.batches)))
            expected = self._run_dummy_steps(batch)
            if capturer is None:
                continue
            self._report(Progress("checking graphs", done, len(decode_runner.batches), under_test=GRAPHS))
            failure = self._attempt(self._capture, capturer, batch) or self._attempt(self._compare, batch, expected)
            self._report(Progress("checking graphs", done + 1, len(decode_runner.batches)))
            check = CheckResult(GRAPHS, not failure, failure or f"{len(decode_runner.graphs)} graphs match eager")
            if failure:
                decode_runner.graphs.clear()
                capturer = None
        return check

    def prefill_graphs(self, capturer: GraphCapturer) -> CheckResult | None:
        """Capture a snapshot's commit and each size, and hold them to eager. A failure costs only these graphs."""
        graphs, sizes = self._runner.prefill.graphs, self._capacity.prefill_graph_rows
        if self._capacity.snapshots and self._runner.state.gdn_states and (failure := self._capture_commit(capturer)):
            self._runner.cache_transfer.commit_graph = None
            return CheckResult(PREFILL_GRAPHS, False, failure)
        for done, rows in enumerate(reversed(sizes)):  # the smaller ones then fit in the memory of the largest
            self._report(Progress("checking prefill graphs", done, len(sizes), under_test=PREFILL_GRAPHS))
            failure = self._attempt(self._capture_prefill, capturer, rows) or self._attempt(self._compare_prefill, rows)
            self._report(Progress("checking prefill graphs", done + 1, len(sizes)))
            if failure:
                graphs.clear()
                return CheckResult(PREFILL_GRAPHS, False, failure)
        return CheckResult(PREFILL_GRAPHS, True, f"{len(graphs)} graphs match eager") if graphs else None

    def time_steps(self) -> list[tuple[int, int, float]]:
        """`Ready.step_seconds`, by which the scheduler chooses how many drafts to verify."""
        capacity, decode_runner, found = self._capacity, self._runner.decode, []
        for sequences in sorted({count for count, _ in capacity.decode_shapes}) if len(capacity.depths) > 1 else ():
            self._report(Progress("timing steps"))
            count = min(sequences, capacity.pages)
            for depth in capacity.depths_for(sequences):
                self._admit(count)
                decodes = [Decode(slot, depth, 0, [0] * (depth + 1)) for slot in range(count)]
                batch = decode_runner.load(decodes, decode_runner.batch_for(sequences, depth + 1))
                seconds = self._runner.accelerator.seconds(partial(decode_runner.run, batch, depth), repeats=2)
                found.append((sequences, depth, seconds))
        return found

    def _capture_commit(self, capturer: GraphCapturer) -> str | None:
        def compare() -> None:
            if relative_error(self._commit_a_draft(), expected) > tolerance(self._runner.model.context.dtype):
                raise WrongResultError("the graph that commits drafts differs from eager")

        self._report(Progress("checking prefill graphs", under_test=PREFILL_GRAPHS))
        expected = self._commit_a_draft()
        failure = self._attempt(self._runner.cache_transfer.capture, capturer) or self._attempt(compare)
        self._report(Progress("checking prefill graphs"))
        return failure

    def _commit_a_draft(self) -> list[Tensor]:
        """The state that results, for one head of each layer."""
        runner = self._runner
        self._admit(1)
        batch = runner.decode.load([Decode(0, 1, 0, [1, 2])])
        batch.recv_hidden.copy_(self._noise(batch.recv_hidden.shape))
        runner.decode.forward(batch)
        runner.cache_transfer.commit_state(0, min(2, self._limit - 1))
        return [gdn.state[0, -1].clone() for gdn in runner.state.gdn_states]

    def _capture_prefill(self, capturer: GraphCapturer, rows: int) -> None:
        runner = self._runner
        graph = PrefillGraph(runner.model, rows, runner.state.scratch_slot, runner.accelerator, capturer)
        runner.prefill.graphs.insert(0, graph)

    def _compare_prefill(self, rows: int) -> None:
        """On two sequences that leave a few rows for padding."""
        runner, chance = self._runner, random.Random(0)
        lengths = (min(rows - 8, self._capacity.max_model_len - 1, (self._capacity.pages - 1) * PAGE_TOKENS), 5)
        self._admit(2)
        runner.state.map_pages(
            [PageTableUpdate(0, 0, list(range(1, 1 + pages_for(lengths[0])))), PageTableUpdate(1, 0, [0])]
        )
        tokens = [chance.choices(range(self._config.vocab_size), k=length) for length in lengths]
        chunks = [Chunk(slot, 0, own, logprobs=1) for slot, own in enumerate(tokens)]

        def run() -> Tensor:
            message = None if runner.shard.is_first else self._noise(runner.prefill.message_shape(chunks))
            return runner.prefill.run(chunks, message)

        replayed, graphs = run(), runner.prefill.graphs
        try:
            runner.prefill.graphs = []
            expected = run()
        finally:
            runner.prefill.graphs = graphs
        if relative_error([replayed], [expected]) > _PADDING_TOLERANCE:
            raise WrongResultError(f"the graph for {rows} rows differs from eager")

    def _capture(self, capturer: GraphCapturer, batch: DecodeBatch) -> None:
        self._runner.decode.capture(capturer, batch)

    def _compare(self, batch: DecodeBatch, expected: list[Tensor]) -> None:
        error = relative_error(self._run_dummy_steps(batch), expected)
        if error > tolerance(self._runner.model.context.dtype):
            raise WrongResultError(f"the graph for {batch.sequences} x {batch.width} rows differs from eager")

    def _attempt(self, work: Callable[..., None], *arguments: object) -> str | None:
        """What went wrong on any rank of the stage."""
        failure = None
        try:
            work(*arguments)
        except Exception as error:
            self._runner.accelerator.synchronize()
            failure = describe(error)
        return (failure or "they failed on another rank") if self._groups.all_max([bool(failure)])[0] else None

    def _run_dummy_steps(self, batch: DecodeBatch) -> list[Tensor]:
        """A few steps whose sequences, lengths and tokens all change, and what they produce."""
        runner, decode_runner, chance = self._runner, self._runner.decode, random.Random(0)
        count = min(batch.sequences, self._capacity.slots, self._capacity.pages)
        self._admit(count)
        seen, starts = [], [0] * count
        depths = decode_runner.depths(batch) or [0]
        for turn, depth in enumerate([*depths, depths[-1]]):
            decodes = []
            for slot in range(count - (turn == 1 and count > 1)):
                tokens = [chance.randrange(self._config.vocab_size) for _ in range(chance.randint(1, batch.width))]
                num_verified = min(len(tokens), 2)
                decodes.append(Decode(slot, len(tokens) - num_verified, starts[slot], tokens))
                starts[slot] += num_verified
            decode_runner.load(decodes, batch)
            batch.recv_hidden.copy_(self._noise(batch.recv_hidden.shape, seed=turn))
            batch.hidden_out.zero_()
            batch.result.zero_()
            decode_runner.run(batch, depth)
            # Row 0 is real in every span that has room; padding rows are undefined.
            live = runner.accelerator.upload([i for i, d in enumerate(decodes) if d.start + 1 < self._limit])
            if len(live):
                seen += [batch.hidden_out[live * batch.width], batch.result[live, :4], batch.drafts[live].clone()]
        return [tensor for tensor in seen if tensor.numel()]

    @property
    def _limit(self) -> int:
        return min(PAGE_TOKENS, self._capacity.max_model_len)

    def _admit(self, count: int) -> None:
        for slot in range(count):
            self._runner.state.admit(Admission(slot, Sampling(seed=slot, temperature=1.0, top_k=20), 1, self._limit))
        self._runner.state.map_pages([PageTableUpdate(slot, 0, [slot]) for slot in range(count)])

    def _noise(self, shape: tuple[int, ...], seed: int = 0) -> Tensor:
        generator = torch.Generator(self._runner.accelerator.device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=generator.device)
