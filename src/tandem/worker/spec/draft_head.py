"""Holds a small copy of the output head for the MTP head's drafts: low-bit, and over the draft vocabulary only."""

import torch
from torch import Tensor

from tandem.checkpoint.quant_format import DENSE, QuantFormat, draft_head_format
from tandem.contracts.shard import Range
from tandem.contracts.step import initial_draft_vocab
from tandem.device.accelerator import Accelerator
from tandem.kernels.gemm import Gemm
from tandem.loader.quantize import quantize_rows, zero_matrix
from tandem.model.transformer import Transformer

_ROWS_AT_ONCE = 2048
_MAX_DENSE_BYTES = 512 << 20
"""Where packed weights have no fast GEMM, a head of up to this size stays in 16 bits. The plan's reserve covers it."""


class DraftHead:
    """Computes the drafter's logits. Every rank holds the whole head, so drafting exchanges no logits."""

    def __init__(self, model: Transformer, rows: int, accelerator: Accelerator) -> None:
        context, hidden = model.context, model.context.config.hidden_size
        self._model = model
        self._accelerator = accelerator
        self.tokens = torch.full((rows,), -1, device=accelerator.device)
        """int64 [rows]: each row's token, or -1 while the row is free."""
        gemm = self._build(draft_head_format(rows, hidden, on_cpu=not accelerator.is_card))
        if gemm.dequantizes and rows * hidden * context.dtype.itemsize <= _MAX_DENSE_BYTES:
            gemm = self._build(DENSE)
        self.logits = gemm.run

    def replace(self, changes: list[tuple[int, int]]) -> None:
        """Put other tokens' rows of the output head in place, from (row, token) pairs."""
        for some in self._accelerator.upload(list(dict(changes).items())).split(_ROWS_AT_ONCE):
            rows, tokens = some.unbind(1)
            self.tokens[rows] = tokens
            self._write(rows, self._model.head_rows(tokens))

    def _build(self, format: QuantFormat) -> Gemm:
        context, rows = self._model.context, len(self.tokens)
        self._format = format
        self.matrix = zero_matrix(format, rows, context.config.hidden_size, context.dtype, self._accelerator.device)
        self.replace(list(enumerate(initial_draft_vocab(context.config.vocab_size, rows))))
        return context.select_gemm(self.matrix, "decode", mutable=True)

    def _write(self, rows: Tensor, values: Tensor) -> None:
        fresh = zero_matrix(self._format, len(rows), values.shape[1], values.dtype, values.device)
        quantize_rows(values, self._format).copy_into(fresh, 0, Range(0, values.shape[1]))
        self.matrix.data[rows] = fresh.data
        for whole, part in ((self.matrix.scales, fresh.scales), (self.matrix.zeros, fresh.zeros)):
            if whole is not None and part is not None:
                whole[:, rows] = part
