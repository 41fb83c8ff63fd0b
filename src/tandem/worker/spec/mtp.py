"""Drafting with the MTP head, through a small copy of the output head.

The copy is low-bit and covers a shortlist of tokens. A draft only ever saves time, so neither can change a result.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from tandem.contracts.step import initial_draft_vocab
from tandem.device.accelerator import Accelerator
from tandem.kernels.matrix import Matrix
from tandem.kernels.metadata import SamplingRows, Spans
from tandem.loader.quantize import quantize
from tandem.model.context import Batch
from tandem.model.transformer import Transformer
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.state import State

_ROWS_AT_ONCE = 2048


class DraftHead:
    """Whole on every rank, so that drafting exchanges no logits."""

    def __init__(self, model: Transformer, rows: int, accelerator: Accelerator) -> None:
        config = model.context.config
        self._model = model
        self._accelerator = accelerator
        # The CPU has no fast packed product.
        self._packs = accelerator.is_card and config.hidden_size % 128 == 0
        tokens = initial_draft_vocab(config.vocab_size, rows)
        self.tokens = accelerator.upload(tokens + [-1] * (rows - len(tokens)))
        pieces = [self._rows_of(piece.clamp(min=0)) for piece in self.tokens.split(_ROWS_AT_ONCE)]
        self.matrix = Matrix(
            pieces[0].format,
            torch.cat([piece.data for piece in pieces]),
            _join([piece.scales for piece in pieces]),
            _join([piece.zeros for piece in pieces]),
        )
        self.logits: Callable[[Tensor], Tensor] = lambda x: linear(x[None], self.matrix.data)
        if accelerator.is_card:  # the CPU's quickest product works on a copy, which `replace` would not reach
            self.logits = model.context.bind(self.matrix, replicated=True, decode_only=True).is_decode.run

    def replace(self, changes: list[tuple[int, int]]) -> None:
        for piece in self._accelerator.upload(list(dict(changes).items())).split(_ROWS_AT_ONCE):
            rows, tokens = piece.unbind(1)
            fresh = self._rows_of(tokens)
            self.tokens[rows] = tokens
            self.matrix.data[rows] = fresh.data
            for whole, part in ((self.matrix.scales, fresh.scales), (self.matrix.zeros, fresh.zeros)):
                if whole is not None and part is not None:
                    whole[:, rows] = part

    def _rows_of(self, tokens: Tensor) -> Matrix:
        rows = self._model.head_rows(tokens)
        return quantize(rows, "int4") if self._packs else Matrix("dense", rows)


def draft(model: Transformer, head: DraftHead, state: State, batch: DecodeBatch, depth: int) -> None:
    """Give the MTP head the rows that `verify` has just confirmed, then draft `depth` tokens for the next step."""
    assert model.mtp is not None
    slot, num_accepted, width = batch.inputs.slot, batch.num_accepted, batch.width + 1
    start, room = batch.step.start, batch.step.room
    earlier = torch.cat((state.last_hidden[slot, None], batch.hidden_out.unflatten(0, (batch.sequences, -1))), dim=1)
    state.last_hidden.index_copy_(0, slot, earlier[batch.index, num_accepted])
    length = torch.minimum(num_accepted + num_accepted.sign(), room)
    spans = Spans(slot, start, length, batch.mtp_offset, length, width, is_decode=True)
    rows = Batch(spans, model.rope.cos_sin((start[:, None] + batch.steps).flatten()))
    embeddings = model.embed(batch.sequence.flatten())
    if depth == 0:
        model.mtp.update_cache(embeddings, earlier.flatten(0, 1), rows)
        return

    hidden = model.mtp(embeddings, earlier.flatten(0, 1), rows)[batch.mtp_offset + num_accepted]
    # [depth, sequences]: the position of each draft's predecessor, and whether it is within the limit.
    ahead = num_accepted + batch.draft_steps[:depth]
    starts = torch.add(start, ahead, out=batch.draft_starts[:depth])
    alive = batch.draft_alive[:depth].copy_(ahead < length.sign() * room)
    cos_sin = model.rope.cos_sin(starts.flatten()).unflatten(0, (depth, -1))
    drafts: list[Tensor] = []
    for step in range(depth):
        spans = Spans(slot, starts[step], alive[step], batch.index, alive[step], 1, is_decode=True)
        if drafts:
            hidden = model.mtp(model.embed(drafts[-1]), hidden, Batch(spans, cos_sin[step]))
        choice = SamplingRows(spans, columns=head.tokens)
        drafts.append(model.context.ops.sample(head.logits(hidden), state.sampling, choice).clamp_(min=0))
    batch.drafts[:, :depth] = torch.stack(drafts, dim=1)
    state.slot_state.next_tokens[:, 1 : depth + 1].index_copy_(0, slot, batch.drafts[:, :depth])


def _join(context: list[Tensor | None]) -> Tensor | None:
    present = [part for part in context if part is not None]
    return torch.cat(present, dim=1) if present else None
