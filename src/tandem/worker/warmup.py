"""Runs every kind of step once before serving, so that nothing compiles later, and captures the graphs."""

import math
import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tandem.contracts.components import GRAPHS, PREFILL_GRAPHS, Component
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
    DecodeShape,
    PageTableUpdate,
    StepTime,
    pages_for,
)
from tandem.device.graphs import GraphCapturer
from tandem.device.parallel import ParallelGroups
from tandem.errors import TandemError
from tandem.kernels.gemm import SKINNY_ROWS
from tandem.kernels.selftest.compare import describe, tolerance
from tandem.worker.graph_capture import GraphCase, capture_and_compare
from tandem.worker.model_runner import ModelRunner
from tandem.worker.step.decode_batch import DecodeBatch, row_offsets
from tandem.worker.step.prefill_graph import PrefillGraph

_PADDING_TOLERANCE = 0.1
"""How far a padded prefill may differ from an unpadded one. Padding can change the order in which a library's GEMM
sums, and with it how activations round to FP8, in every layer."""


class Warmup:
    """Drives one rank with made-up input. It uses any slots and pages, since no request owns them yet.

    Each pipeline stage warms up on its own, with noise in place of the previous stage's output.
    """

    def __init__(
        self,
        runner: ModelRunner,
        groups: ParallelGroups,
        capacity: Capacity,
        report: Callable[[Progress], None],
        max_segments: int | None = None,
    ) -> None:
        """`max_segments` limits the segments of all graphs together. Work whose graph would exceed it stays eager."""
        self._max_segments = max_segments
        self._runner = runner
        self._groups = groups
        self._capacity = capacity
        self._report = report
        self._vocab_size = runner.model.context.config.vocab_size
        self._tolerance = tolerance(runner.model.context.dtype)
        self._max_len = min(PAGE_TOKENS, capacity.max_model_len)
        """The length limit of the made-up sequences, each of which has one page."""

    def prefill(self) -> None:
        """Run eager prefills. The largest chunk is among them, so that a lack of memory shows now."""
        runner, largest = self._runner, self._admit_largest_chunk()
        for length in sorted({min(length, largest) for length in (16, SKINNY_ROWS + 1, largest)}):
            self._report(Progress("warming up prefill"))
            chunks = [Chunk(0, 0, [0] * length, logprobs=1 if length <= SKINNY_ROWS + 1 else None)]
            hidden = self._run_chunks(chunks)
            if runner.shard.is_last:
                runner.prefill.outputs(chunks, hidden)
            runner.accelerator.synchronize()
        if self._capacity.snapshots:
            for kind in (CopyKind.SAVE, CopyKind.RESTORE):
                runner.cache_transfer.run(CacheCopy(kind, 0, 0, largest))

    def rehearse(self) -> None:
        """Run the largest image and the largest chunk again, now that all graphs hold their memory.

        A card that is too full then fails at start-up, and not at the first long prompt.
        """
        self._report(Progress("rehearsing the largest prefill"))
        length = self._admit_largest_chunk()
        features = self._encode_largest_image()  # A real image's features stay in memory during its chunks too.
        self._run_chunks([Chunk(0, 0, [0] * length)])
        self._runner.accelerator.synchronize()
        del features

    def decode_eagerly(self) -> None:
        """Run every decode shape, for a rank that has no graphs."""
        shapes = self._capacity.decode_shapes
        for done, shape in enumerate(shapes):
            self._report(Progress("warming up decode", done, len(shapes)))
            self._run_decodes(shape)

    def decode_graphs(self, capturer: GraphCapturer) -> CheckResult:
        """Capture the graphs of every decode shape. If any fails, the rank keeps none of them.

        The shapes with the fewest sequences come first. Their steps gain the most, if there is no room for all graphs.
        """
        decode = self._runner.decode
        cases = [
            GraphCase(
                f"for {shape.sequences} sequences in {shape.rows} rows",
                run=partial(self._run_decodes, shape),
                capture=partial(decode.capture, capturer, shape),
                discard=partial(decode.discard, shape),
                tolerance=self._tolerance,
            )
            for shape in sorted(self._capacity.decode_shapes, key=lambda shape: (shape.sequences, shape.rows))
        ]
        if error := self._capture_all(GRAPHS, cases, capturer):
            decode.graphs.clear()
            self.decode_eagerly()
            return CheckResult(str(GRAPHS), False, error)
        eager_shapes = len(cases) - len({shape for shape, _ in decode.graphs})
        return CheckResult(str(GRAPHS), True, _summary(len(decode.graphs), eager_shapes))

    def prefill_graphs(self, capturer: GraphCapturer) -> CheckResult | None:
        """Capture a snapshot's commit and each size of prefill. A failure costs these graphs, but not the decodes'."""
        runner, cases = self._runner, []
        if self._capacity.snapshots and runner.state.gdn_states:
            capture = partial(runner.cache_transfer.capture, capturer)
            discard = self._discard_commit
            cases.append(GraphCase("that commits drafts", self._commit_a_draft, capture, discard, self._tolerance))
        # The largest comes first, so that the smaller graphs fit in its memory.
        for rows in reversed(self._capacity.prefill_graph_rows):
            run, capture = partial(self._run_prefill, rows), partial(self._capture_prefill, capturer, rows)
            cases.append(GraphCase(f"for {rows} rows", run, capture, self._discard_prefill, _PADDING_TOLERANCE))
        if error := self._capture_all(PREFILL_GRAPHS, cases, capturer):
            self._discard_commit()
            runner.prefill.graphs.clear()
            return CheckResult(str(PREFILL_GRAPHS), False, error)
        sizes, kept = len(self._capacity.prefill_graph_rows), len(runner.prefill.graphs)
        if not sizes:
            return None
        return CheckResult(str(PREFILL_GRAPHS), True, _summary(kept, sizes - kept))

    def time_steps(self) -> list[StepTime]:
        """Time a full step of every shape and depth. The scheduler chooses how many drafts to verify by these times."""
        if not self._capacity.speculates:
            return []
        decode, seconds = self._runner.decode, partial(self._runner.accelerator.seconds, repeats=2)
        times = []
        for shape in self._capacity.decode_shapes:
            self._report(Progress("timing steps"))
            count = self._most_sequences(shape)
            query_len = min(shape.rows // count, shape.max_query_len)
            self._admit(count)
            batch = self._load_timed_step(shape, count, query_len)
            layers = seconds(partial(decode.forward, batch))
            for depth in self._capacity.depths_for(shape.sequences):
                sampling = seconds(partial(decode.sample, batch, depth)) if self._runner.shard.is_last else 0.0
                times.append(StepTime(shape, depth, layers + sampling))
        return times

    def _load_timed_step(self, shape: DecodeShape, sequences: int, query_len: int) -> DecodeBatch:
        """Load a step that is to be timed.

        For a mixture of experts, every row gets its own input. Equal rows would all choose the same experts, so the
        step would read too few weights, and drafts would seem nearly free.
        """
        has_experts, dice = self._runner.model.context.config.moe is not None, random.Random(0)
        vocabulary = range(self._vocab_size if has_experts else 1)
        decodes = [Decode(slot, query_len - 1, 0, dice.choices(vocabulary, k=query_len)) for slot in range(sequences)]
        batch = self._runner.decode.load(decodes, shape)
        if has_experts:
            batch.hidden_in.copy_(self._noise(batch.hidden_in.shape))
        return batch

    def _capture_all(self, subject: Component, cases: list[GraphCase], capturer: GraphCapturer) -> str | None:
        """Capture and compare the cases in turn, and return the first error.

        A link or a kernel that has fallen back can cut graphs more often than the memory plan expects. The first case
        that exceeds the limit on segments is then discarded, and the cases after it only run eagerly.
        """
        activity, has_room = f"checking {subject}", True
        for done, case in enumerate(cases):
            self._report(Progress(activity, done, len(cases)))
            expected = case.run()  # A crash in this eager run must not be blamed on graphs.
            if not has_room:
                continue
            self._report(Progress(activity, done, len(cases), under_test=subject))
            error = capture_and_compare(case, expected, self._runner.accelerator, self._groups)
            self._report(Progress(activity, done + 1, len(cases)))
            if error:
                return error
            if self._exceeds_limit(capturer):
                self._runner.accelerator.synchronize()
                case.discard()
                has_room = False
        return None

    def _exceeds_limit(self, capturer: GraphCapturer) -> bool:
        """Return whether any rank of the stage holds too many segments."""
        if self._max_segments is None:
            return False
        return bool(self._groups.all_max([capturer.num_segments > self._max_segments])[0])

    def _admit_largest_chunk(self) -> int:
        """Start a sequence in slot 0 that has pages for the largest chunk, and return that chunk's length."""
        length = min(self._capacity.max_chunk_tokens, self._capacity.max_model_len - 1)
        self._admit(1)
        self._runner.state.map_pages([PageTableUpdate(0, 0, [0] * pages_for(length))])
        return length

    def _encode_largest_image(self) -> Tensor | None:
        """Encode a square image of the most tokens that a request may have. Returns None without a vision tower."""
        vision = self._runner.model.context.config.vision
        if vision is None or not self._runner.shard.vision:
            return None
        tokens = min(vision.max_pixels // (vision.patch_size * vision.merge_size) ** 2, self._capacity.max_model_len)
        rows = max(math.isqrt(tokens), 1)
        try:
            features = self._runner.images.rehearse(rows, max(tokens // rows, 1))
            self._runner.accelerator.synchronize()
        except RuntimeError as error:
            raise TandemError(
                f"An image of {tokens:,} tokens, the largest that this model takes, failed: {describe(error)}. "
                "Lower --gpu-memory-utilization if memory ran out, or serve text only with --language-model-only."
            ) from error
        return features

    def _run_decodes(self, shape: DecodeShape) -> list[Tensor]:
        """Run a few steps whose sequences, lengths and tokens all change, and return what they produce."""
        runner, dice = self._runner, random.Random(0)
        count = self._most_sequences(shape)
        self._admit(count)
        results, starts = [], [0] * count
        depths = runner.decode.depths(shape) or (0,)
        for turn, depth in enumerate([*depths, depths[-1]]):
            sequences = count - 1 if turn == 1 and count > 1 else count
            decodes = []
            for slot, query_len in enumerate(_ragged_lengths(shape, sequences, dice)):
                num_known = min(query_len, 2)
                tokens = dice.choices(range(self._vocab_size), k=query_len)
                decodes.append(Decode(slot, query_len - num_known, starts[slot], tokens))
                starts[slot] += num_known
            batch = runner.decode.load(decodes, shape)
            batch.hidden_in.copy_(self._noise(batch.hidden_in.shape, seed=turn))
            batch.hidden_out.zero_()
            batch.output_buffer.zero_()
            runner.decode.run(batch, depth)
            # Padding rows are undefined, so only the first row of each span below its length limit is compared.
            offsets = row_offsets(decodes)
            live = [(index, offsets[index]) for index, one in enumerate(decodes) if one.start + 1 < self._max_len]
            if live:
                span, row = runner.accelerator.upload(live).unbind(1)
                output = batch.output
                results += [batch.hidden_out[row], output.num_accepted[span], output.non_finite[span]]
                results += [output.tokens[row + span + 1], batch.drafts[span]]
        return [tensor for tensor in results if tensor.numel()]

    def _commit_a_draft(self) -> list[Tensor]:
        """Commit an accepted draft as a snapshot would, and return the state of one head of each layer."""
        runner = self._runner
        self._admit(1)
        batch = runner.decode.load([Decode(0, 1, 0, [1, 2])])
        batch.hidden_in.copy_(self._noise(batch.hidden_in.shape))
        runner.decode.forward(batch)
        runner.cache_transfer.commit_state(0, min(2, self._max_len - 1))
        return [gdn.state[0, -1].clone() for gdn in runner.state.gdn_states]

    def _capture_prefill(self, capturer: GraphCapturer, rows: int) -> None:
        runner = self._runner
        graph = PrefillGraph(runner.model, rows, runner.state.scratch_slot, runner.accelerator, capturer)
        runner.prefill.graphs.insert(0, graph)

    def _discard_prefill(self) -> None:
        """Free the prefill graph that was captured last."""
        del self._runner.prefill.graphs[0]

    def _discard_commit(self) -> None:
        self._runner.cache_transfer.commit_graph = None

    def _run_prefill(self, rows: int) -> list[Tensor]:
        """Prefill two sequences that leave a few of `rows` for padding, in the graph of that size if there is one."""
        runner, dice = self._runner, random.Random(0)
        lengths = (min(rows - 8, self._capacity.max_model_len - 1, (self._capacity.pages - 1) * PAGE_TOKENS), 5)
        self._admit(2)
        first_pages = list(range(1, 1 + pages_for(lengths[0])))
        runner.state.map_pages([PageTableUpdate(0, 0, first_pages), PageTableUpdate(1, 0, [0])])
        chunks = [
            Chunk(slot, 0, dice.choices(range(self._vocab_size), k=length), logprobs=1)
            for slot, length in enumerate(lengths)
        ]
        graphs = runner.prefill.graphs
        runner.prefill.graphs = [graph for graph in graphs if graph.rows == rows]
        try:
            return [self._run_chunks(chunks)]
        finally:
            runner.prefill.graphs = graphs

    def _run_chunks(self, chunks: list[Chunk]) -> Tensor:
        prefill = self._runner.prefill
        return prefill.run(chunks, None if self._runner.shard.is_first else self._noise(prefill.message_shape(chunks)))

    def _most_sequences(self, shape: DecodeShape) -> int:
        return min(shape.sequences, self._capacity.slots, self._capacity.pages)

    def _admit(self, count: int) -> None:
        """Start new sequences in the first `count` slots, each with the page of the same number."""
        for slot in range(count):
            self._runner.state.admit(Admission(slot, Sampling(seed=slot, temperature=1.0, top_k=20), 1, self._max_len))
        self._runner.state.map_pages([PageTableUpdate(slot, 0, [slot]) for slot in range(count)])

    def _noise(self, shape: tuple[int, ...], seed: int = 0) -> Tensor:
        generator = torch.Generator(self._runner.accelerator.device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=generator.device)


def _summary(graphs: int, eager_sizes: int) -> str:
    if not eager_sizes:
        return f"{graphs} graphs match eager"
    return f"{graphs} graphs match eager; sizes that run eagerly, for lack of memory for graphs: {eager_sizes}"


def _ragged_lengths(shape: DecodeShape, sequences: int, dice: random.Random) -> list[int]:
    """Return random query lengths that fit the shape together."""
    lengths, spare_rows = [], shape.rows - sequences
    for _ in range(sequences):
        extra_rows = dice.randint(0, min(spare_rows, shape.max_query_len - 1))
        lengths.append(1 + extra_rows)
        spare_rows -= extra_rows
    dice.shuffle(lengths)
    return lengths
