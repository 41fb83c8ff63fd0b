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
        self.depths = capacity.depths if drafter else ()
        out_dtype = context.dtype if context.shard.is_last else torch.float32
        self.batches = [
            DecodeBatch(sequences, width, capacity.depths[-1], context.config, out_dtype, accelerator)
            for sequences, width in sorted(set(capacity.decode_shapes), key=lambda shape: (shape[0] * shape[1], shape))
        ]
        self.graphs: dict[tuple[DecodeBatch, int | None], Graph] = {}
        """Verification under the depth None, and drafting under each depth."""

    def load(self, decodes: list[Decode], batch: DecodeBatch | None = None) -> DecodeBatch:
        """Write the inputs into the smallest shape that holds them."""
        width = max(decode.query_len for decode in decodes)
        batch = batch or next(b for b in self.batches if b.sequences >= len(decodes) and b.width >= width)
        batch.load(decodes, self._state.scratch_slot)
        return batch

    def run(self, batch: DecodeBatch, depth: int) -> None:
        for part in (None, depth) if self._drafter else (None,):
            if graph := self.graphs.get((batch, part)):
                graph.replay()
            else:
                self._compute(batch, part)

    def capture(self, capturer: GraphCapturer, batch: DecodeBatch) -> None:
        for part in (None, *self.depths):
            self.graphs[batch, part] = capturer.capture(partial(self._compute, batch, part))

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

    def _compute(self, batch: DecodeBatch, depth: int | None) -> None:
        """Nothing here reads a tensor on the host: running eagerly and capturing a graph call the same functions."""
        if depth is None:
            self._verify(batch)
        elif self._drafter:
            self._drafter.propose(batch, depth)
            if depth:
                next_drafts = self._state.slot_state.next_tokens[:, 1 : depth + 1]
                next_drafts.index_copy_(0, batch.inputs.slot, batch.drafts[:, :depth])

    def _verify(self, batch: DecodeBatch) -> None:
        """Complete the inputs, run the layers, sample, and commit what was accepted."""
        model, state, slot, step = self._model, self._state, batch.inputs.slot, batch.step
        ops = model.context.ops
        ops.prepare_decode(state.slot_state, batch.inputs, step)
        spans = Spans(slot, step.start, step.length, batch.offset, step.num_verified, batch.width, is_decode=True)
        residual = model.embed(step.tokens.flatten()).float() if model.context.shard.is_first else batch.recv_hidden
        forward = model.forward(residual, Batch(spans, model.rope.cos_sin(step.positions.flatten())))
        batch.hidden_out.copy_(forward_pass.run(model.context, forward))
        state.slot_state.state_len.index_copy_(0, slot, step.start + step.num_verified)
        if state.sampling is not None:
            rows = SamplingRows(spans, step.tokens, batch.masks, batch.masked)
            sampled = ops.sample(model.logits(batch.hidden_out), state.sampling, rows).view_as(step.tokens)
            ops.accept_drafts(state.slot_state, slot, step, sampled, state.sampling.token_counts, batch.result)
