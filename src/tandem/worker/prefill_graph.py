"""A short prefill as a graph. Launched one by one, its kernels would keep the host busier than the card."""

import torch
from torch import Tensor

from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.model import forward_pass
from tandem.model.context import Batch
from tandem.model.transformer import Transformer
from tandem.worker.pieces import Piece, prefill_spans, upload_fields

_SPANS = 4


class PrefillGraph:
    """The layers, for up to `rows` rows of up to four sequences. Unused spans are empty, and aim at `scratch_slot`."""

    def __init__(
        self, model: Transformer, rows: int, scratch_slot: int, accelerator: Accelerator, capturer: GraphCapturer
    ) -> None:
        context, device = model.context, accelerator.device
        self._model = model
        self.rows = rows
        self._padding = Piece(scratch_slot, 0, 0)
        self._accelerator = accelerator
        self._fields = upload_fields([self._padding] * _SPANS, accelerator)
        self._cos_sin = model.rope.cos_sin(torch.zeros(rows, dtype=torch.int64, device=device))
        self._residual = torch.zeros((rows, context.config.hidden_size), device=device)
        self._taps = self._residual.new_zeros((len(model.taps), *self._residual.shape))
        self._forward()
        self._graph = capturer.capture(self._forward)

    def holds(self, pieces: list[Piece]) -> bool:
        return len(pieces) <= _SPANS and sum(piece.length for piece in pieces) <= self.rows

    def run(self, pieces: list[Piece], residual: Tensor, batch: Batch) -> Tensor:
        """As `Transformer.forward`."""
        rows, received, context = len(residual), self._model.received_taps, self._model.context
        self._fields.copy_(upload_fields(pieces + [self._padding] * (_SPANS - len(pieces)), self._accelerator))
        self._cos_sin[:rows], self._residual[:rows] = batch.cos_sin, residual
        self._graph.replay()
        if batch.taps is not None:
            batch.taps[received:] = self._taps[received:, :rows]
        return self._residual[:rows].to(context.dtype if context.shard.is_last else torch.float32, copy=True)

    def _forward(self) -> None:
        batch = Batch(prefill_spans(self._fields, self.rows), self._cos_sin, self._taps)
        self._residual.copy_(forward_pass.run(self._model.context, self._model.forward(self._residual, batch)))
