"""Running every kind of step once before serving, so that nothing compiles later, and proving the graphs."""

import random
from collections.abc import Callable

import torch
from torch import Tensor

from tandem.contracts.deployment import CheckResult
from tandem.contracts.messages import GRAPHS, Progress
from tandem.contracts.request import Sampling
from tandem.contracts.step import PAGE_TOKENS, Admission, CacheCopy, Capacity, Chunk, CopyKind, Decode, PageTableUpdate
from tandem.device.graphs import Recorder
from tandem.device.parallel import Mesh
from tandem.kernels.selftest.ops import relative_error, tolerance
from tandem.model.linear import SHORT_ROWS
from tandem.worker.autotune import WrongResultError, describe
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.model_runner import Rank


class Rehearsal:
    """Uses slots and pages freely, since nobody owns them yet. Each stage rehearses alone, on made-up input."""

    def __init__(self, rank: Rank, mesh: Mesh, capacity: Capacity, report: Callable[[Progress], None]) -> None:
        self._rank = rank
        self._mesh = mesh
        self._capacity = capacity
        self._report = report
        self._config = rank.network.parts.config

    def prefill(self) -> None:
        """The largest chunk too, so that a lack of memory shows now."""
        rank, largest = self._rank, min(self._capacity.max_chunk_tokens, self._capacity.max_model_len - 1)
        self._admit(1)
        rank.state.map_pages([PageTableUpdate(0, 0, [0] * -(-largest // PAGE_TOKENS))])
        for length in sorted({min(length, largest) for length in (16, SHORT_ROWS + 1, largest)}):
            self._report(Progress("rehearsing prefill"))
            chunks = [Chunk(0, 0, [0] * length, logprobs=1 if length <= SHORT_ROWS + 1 else None)]
            rank.prefill.run(chunks, None if rank.shard.is_first else self._noise(rank.prefill.message_shape(chunks)))
            rank.accelerator.synchronize()
        if self._capacity.snapshots:
            for kind in (CopyKind.SAVE, CopyKind.RESTORE):
                rank.snapshots.carry_out(CacheCopy(kind, 0, 0, largest))

    def decode(self, recorder: Recorder | None) -> CheckResult | None:
        """With a recorder, capture every shape and hold its replay to eager; any failure leaves the rank eager."""
        decoder, check = self._rank.decoder, None
        for done, batch in enumerate(decoder.batches):
            self._report(Progress("rehearsing decode", done, len(decoder.batches)))
            expected = self._play(batch)
            if recorder is None:
                continue
            self._report(Progress("proving graphs", done, len(decoder.batches), trial=GRAPHS))
            failure = self._attempt(self._record, recorder, batch) or self._attempt(self._compare, batch, expected)
            self._report(Progress("proving graphs", done + 1, len(decoder.batches)))
            check = CheckResult(GRAPHS, not failure, failure or f"{len(decoder.graphs)} graphs match eager")
            if failure:
                decoder.graphs.clear()
                recorder = None
        return check

    def _record(self, recorder: Recorder, batch: DecodeBatch) -> None:
        self._rank.decoder.record(recorder, batch)

    def _compare(self, batch: DecodeBatch, expected: list[Tensor]) -> None:
        error = relative_error(self._play(batch), expected)
        if error > tolerance(self._rank.network.parts.dtype):
            raise WrongResultError(f"the graph for {batch.sequences} x {batch.width} rows differs from eager")

    def _attempt(self, work: Callable[..., None], *arguments: object) -> str | None:
        """What went wrong on any rank of the stage."""
        failure = None
        try:
            work(*arguments)
        except Exception as error:
            self._rank.accelerator.synchronize()
            failure = describe(error)
        return (failure or "they failed on another rank") if self._mesh.worst([bool(failure)])[0] else None

    def _play(self, batch: DecodeBatch) -> list[Tensor]:
        """A few steps whose sequences, lengths and tokens all change, and what they produce."""
        rank, decoder, chance = self._rank, self._rank.decoder, random.Random(0)
        count = min(batch.sequences, self._capacity.slots, self._capacity.pages)
        self._admit(count)
        seen, starts = [], [0] * count
        for turn, depth in enumerate([*(decoder.depths or [0]), max(decoder.depths, default=0)]):
            decodes = []
            for slot in range(count - (turn == 1 and count > 1)):
                tokens = [chance.randrange(self._config.vocab_size) for _ in range(chance.randint(1, batch.width))]
                known = min(len(tokens), 2)
                decodes.append(Decode(slot, len(tokens) - known, starts[slot], tokens))
                starts[slot] += known
            decoder.load(decodes, batch)
            batch.incoming.copy_(self._noise(batch.incoming.shape, seed=turn))
            batch.outgoing.zero_()
            batch.report.zero_()
            decoder.run(batch, depth)
            # Row 0 is real in every span that has room; padding rows are undefined.
            live = rank.accelerator.upload([i for i, d in enumerate(decodes) if d.start + 1 < self._limit])
            if len(live):
                seen += [batch.outgoing[live * batch.width], batch.report[live, :4], batch.drafts[live].clone()]
        return [tensor for tensor in seen if tensor.numel()]

    @property
    def _limit(self) -> int:
        return min(PAGE_TOKENS, self._capacity.max_model_len)

    def _admit(self, count: int) -> None:
        for slot in range(count):
            self._rank.state.admit(Admission(slot, Sampling(seed=slot, temperature=1.0, top_k=20), 1, self._limit))
        self._rank.state.map_pages([PageTableUpdate(slot, 0, [slot]) for slot in range(count)])

    def _noise(self, shape: tuple[int, ...], seed: int = 0) -> Tensor:
        generator = torch.Generator(self._rank.accelerator.device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=generator.device)
