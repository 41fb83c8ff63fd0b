"""Runs a short prefill as a graph. Launching its kernels one by one would take the host longer than the card needs."""

import torch
from torch import Tensor

from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.kernels.metadata import Span
from tandem.model import forward_pass
from tandem.model.context import Batch
from tandem.model.transformer import Transformer
from tandem.worker.step.spans import prefill_spans, total_rows, upload_fields

_MAX_SPANS = 4


class PrefillGraph:
    """A graph of the layers, for up to `rows` rows of up to four sequences."""

    def __init__(
        self, model: Transformer, rows: int, scratch_slot: int, accelerator: Accelerator, capturer: GraphCapturer
    ) -> None:
        context, device = model.context, accelerator.device
        self.rows = rows
        self._model = model
        self._scratch_slot = scratch_slot
        self._accelerator = accelerator
        self._fields = self._upload([])
        self._cos_sin = model.rope.cos_sin(torch.zeros(rows, dtype=torch.int64, device=device))
        self._residual = torch.zeros((rows, context.config.hidden_size), device=device)
        self._taps = self._residual.new_zeros((len(model.taps), *self._residual.shape))
        self._forward()  # Kernels must be compiled before the capture.
        self._graph = capturer.capture(self._forward)

    def holds(self, spans: list[Span]) -> bool:
        return len(spans) <= _MAX_SPANS and total_rows(spans) <= self.rows

    def run(self, spans: list[Span], residual: Tensor, batch: Batch) -> Tensor:
        """Return what `Transformer.forward` would, and fill `batch.taps` as it would."""
        rows, received, context = len(residual), self._model.received_taps, self._model.context
        self._fields.copy_(self._upload(spans))
        self._cos_sin[:rows], self._residual[:rows] = batch.cos_sin, residual
        self._graph.replay()
        if batch.taps is not None:
            batch.taps[received:] = self._taps[received:, :rows]
        return self._residual[:rows].to(context.dtype if context.shard.is_last else torch.float32, copy=True)

    def _upload(self, spans: list[Span]) -> Tensor:
        """Upload the spans, followed by empty spans that aim at the scratch slot."""
        empty = Span(self._scratch_slot, start=0, length=0, offset=total_rows(spans), num_known=0)
        return upload_fields(spans + [empty] * (_MAX_SPANS - len(spans)), self._accelerator)

    def _forward(self) -> None:
        batch = Batch(prefill_spans(self._fields, self.rows), self._cos_sin, self._taps)
        self._residual.copy_(forward_pass.run(self._model.context, self._model.forward(self._residual, batch)))
