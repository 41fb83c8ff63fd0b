"""Running a plan's decodes, eagerly or by replaying graphs.

One rule serves sampling and verification. Every row samples its own token, with noise that depends on the seed and
the position alone, and a draft is accepted when it is that token. So drafts change the speed, never the text.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from tandem.contracts.request import Logprobs
from tandem.contracts.step import Capacity, Decode, SeqOutput
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import Graph, GraphCapturer
from tandem.kernels.metadata import SamplingRows, Spans
from tandem.model import forward_pass
from tandem.model.context import Batch
from tandem.model.transformer import Transformer
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.logprobs import score_tokens
from tandem.worker.spec.drafter import Drafter
from tandem.worker.state import State


class DecodeRunner:
    def __init__(
        self, model: Transformer, drafter: Drafter | None, state: State, capacity: Capacity, accelerator: Accelerator
    ) -> None:
        context = model.context
        self._model = model
        self._drafter = drafter
        self._state = state
        self._accelerator = accelerator
        self._capacity = capacity
        out_dtype = context.dtype if context.shard.is_last else torch.float32
        shapes = sorted(set(capacity.decode_shapes), key=lambda shape: (shape[0] * shape[1], shape))
        most_rows = shapes[-1][0] * shapes[-1][1]
        taps = torch.zeros((len(model.taps), most_rows, context.config.hidden_size), device=accelerator.device)
        self.batches = [
            DecodeBatch(sequences, width, capacity.depths[-1], context.config, out_dtype, taps, accelerator)
            for sequences, width in shapes
        ]
        self.graphs: dict[tuple[DecodeBatch, int | None], Graph] = {}
        """The layers under the depth None; sampling and drafting under each depth.

        Grammar masks can arrive between the two. Also, Intel's driver blocks the host when a graph is replayed that
        is still running, which two that alternate avoid.
        """

    def depths(self, batch: DecodeBatch) -> list[int]:
        """None before the last stage."""
        return self._capacity.depths_for(batch.sequences) if self._state.sampling else []

    def batch_for(self, sequences: int, width: int) -> DecodeBatch:
        """The smallest shape that holds them."""
        return next(batch for batch in self.batches if batch.sequences >= sequences and batch.width >= width)

    def load(self, decodes: list[Decode], batch: DecodeBatch | None = None) -> DecodeBatch:
        batch = batch or self.batch_for(len(decodes), max(decode.query_len for decode in decodes))
        batch.load(decodes, self._state.scratch_slot)
        return batch

    def forward(self, batch: DecodeBatch) -> None:
        if graph := self.graphs.get((batch, None)):
            graph.replay()
        else:
            self._forward(batch)

    def sample(self, batch: DecodeBatch, depth: int) -> None:
        if graph := self.graphs.get((batch, depth)):
            graph.replay()
        else:
            self._sample(batch, depth)

    def run(self, batch: DecodeBatch, depth: int) -> None:
        self.forward(batch)
        if self._state.sampling:
            self.sample(batch, depth)

    def capture(self, capturer: GraphCapturer, batch: DecodeBatch) -> None:
        self.graphs[batch, None] = capturer.capture(partial(self._forward, batch))
        for depth in self.depths(batch):
            self.graphs[batch, depth] = capturer.capture(partial(self._sample, batch, depth))

    def outputs(self, batch: DecodeBatch, decodes: list[Decode], depth: int) -> Callable[[], list[SeqOutput]]:
        """Call the result once the device has caught up."""
        result = self._accelerator.download(batch.result)
        wanted = [self._state.owners[decode.slot].sampling.logprobs for decode in decodes]
        scores: Callable[[], list[Logprobs]] | None = None
        if counts := [count for count in wanted if count is not None]:
            tokens = batch.tokens[:, 1:].flatten()
            scores = score_tokens(self._model, self._accelerator, batch.hidden_out, tokens, max(counts))

        def read() -> list[SeqOutput]:
            scored, outputs = scores() if scores else [], []
            for index, (decode, row, count) in enumerate(zip(decodes, result.tolist(), wanted, strict=False)):
                own = [] if count is None else scored[index * batch.width : (index + 1) * batch.width]
                outputs.append(batch.output(decode, row, depth, [replace(e, top=e.top[:count]) for e in own]))
            return outputs

        return read

    def _forward(self, batch: DecodeBatch) -> None:
        """Complete the inputs and run the layers. Running eagerly and capturing a graph call the same functions."""
        model, state, step = self._model, self._state, batch.step
        model.context.ops.prepare_decode(state.slot_state, batch.inputs, step)
        residual = model.embed(step.tokens.flatten()).float() if model.context.shard.is_first else batch.recv_hidden
        rows = Batch(_spans(batch), model.rope.cos_sin(step.positions.flatten()), batch.taps)
        batch.hidden_out.copy_(forward_pass.run(model.context, model.forward(residual, rows)))
        state.slot_state.state_len.index_copy_(0, batch.inputs.slot, step.start + step.num_verified)

    def _sample(self, batch: DecodeBatch, depth: int) -> None:
        """Sample, commit what was accepted, and draft."""
        state, slot, step, ops = self._state, batch.inputs.slot, batch.step, self._model.context.ops
        assert state.sampling is not None
        rows = SamplingRows(_spans(batch), step.tokens, batch.masks, batch.masked)
        sampled = ops.sample(self._model.logits(batch.hidden_out), state.sampling, rows).view_as(step.tokens)
        ops.accept_drafts(state.slot_state, slot, step, sampled, state.sampling.token_counts, batch.result)
        if self._drafter:
            self._drafter.propose(batch, depth)
            if depth:
                state.slot_state.next_tokens[:, 1 : depth + 1].index_copy_(0, slot, batch.drafts[:, :depth])


def _spans(batch: DecodeBatch) -> Spans:
    step = batch.step
    return Spans(batch.inputs.slot, step.start, step.length, batch.offset, step.num_verified, batch.width, True)
