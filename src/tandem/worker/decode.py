"""Running a plan's decodes, eagerly or by replaying graphs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from tandem.contracts.step import Capacity, Decode, SeqOutput
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import Graph, GraphCapturer
from tandem.model.transformer import Transformer
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.logprobs import score_tokens
from tandem.worker.spec.mtp import DraftHead, draft
from tandem.worker.state import State
from tandem.worker.verification import verify


class DecodeRunner:
    def __init__(self, model: Transformer, state: State, capacity: Capacity, accelerator: Accelerator) -> None:
        context = model.context
        self._model = model
        self._state = state
        self._accelerator = accelerator
        self.draft_head = DraftHead(model, capacity.draft_vocab_size, accelerator) if model.mtp else None
        self.depths = capacity.depths if model.mtp else ()
        hidden_out = context.dtype if context.shard.is_last else torch.float32
        self.batches = [
            DecodeBatch(sequences, width, capacity.depths[-1], context.config, hidden_out, accelerator)
            for sequences, width in sorted(set(capacity.decode_shapes), key=lambda shape: (shape[0] * shape[1], shape))
        ]
        self.graphs: dict[tuple[DecodeBatch, int | None], Graph] = {}
        """Verification under the depth None, and drafting under each depth."""

    def load(self, decodes: list[Decode], batch: DecodeBatch | None = None) -> DecodeBatch:
        """Write the orders into the smallest shape that holds them."""
        width = max(decode.query_len for decode in decodes)
        batch = batch or next(b for b in self.batches if b.sequences >= len(decodes) and b.width >= width)
        batch.load(decodes, self._state.scratch_slot)
        return batch

    def run(self, batch: DecodeBatch, depth: int) -> None:
        for part in (None, depth) if self.draft_head else (None,):
            graph = self.graphs.get((batch, part))
            if graph:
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
        scores: Callable[[], list] = list
        if counts := [count for count in wanted if count is not None]:
            tokens = batch.sequence[:, 1:].flatten()
            scores = score_tokens(self._model, self._accelerator, batch.hidden_out, tokens, max(counts))

        def read() -> list[SeqOutput]:
            scored, outputs = scores(), []
            for index, (decode, row, count) in enumerate(zip(decodes, result.tolist(), wanted, strict=False)):
                own = [] if count is None else scored[index * batch.width : (index + 1) * batch.width]
                outputs.append(batch.output(decode, row, depth, [replace(e, top=e.top[:count]) for e in own]))
            return outputs

        return read

    def _compute(self, batch: DecodeBatch, depth: int | None) -> None:
        if depth is None:
            verify(self._model, self._state, batch)
        elif self.draft_head:
            draft(self._model, self.draft_head, self._state, batch, depth)
