"""Drafts with the checkpoint's own multi-token prediction (MTP) head, one token for each pass."""

import torch
from torch import Tensor

from tandem.contracts.step import Capacity
from tandem.device.accelerator import Accelerator
from tandem.kernels.metadata import PagedKV, SamplingRows, Spans
from tandem.model.context import Batch
from tandem.model.mtp import MtpHead
from tandem.model.transformer import Transformer
from tandem.model.weights import MtpWeights
from tandem.worker.checksum import tensors_in
from tandem.worker.spec.draft_head import DraftHead
from tandem.worker.spec.drafter import PrefilledRows
from tandem.worker.state import State
from tandem.worker.step.decode_batch import DecodeBatch
from tandem.worker.step.spans import pad_rows, positions_of


class MtpDrafter:
    """Drafts with the MTP head. The head keeps KV pages of its own, and each slot's last hidden state."""

    def __init__(
        self, model: Transformer, weights: MtpWeights, state: State, capacity: Capacity, accelerator: Accelerator
    ) -> None:
        self._model = model
        self._state = state
        self._accelerator = accelerator
        self._last_hidden = state.slots["mtp.last_hidden"]
        """[slots, hidden]: the model's hidden state of the position before the slot's next row."""
        self._mtp = MtpHead(model.context, weights, PagedKV(state.pages["mtp.kv"], state.page_table, first_key=1))
        self.head = DraftHead(model, capacity.draft_vocab_size, accelerator)
        self.allocated_bytes = sum(tensor.nbytes for tensor in tensors_in(self.head.matrix))

        sequences, device = capacity.max_num_seqs, accelerator.device
        rows = max(shape.rows + shape.sequences for shape in capacity.decode_shapes)
        self._arange = torch.arange(max(rows, capacity.depths[-1]), device=device)
        # An even pitch keeps each row aligned to 16 bytes. Triton compiles again for a pointer that is not.
        size = (2, capacity.depths[-1], sequences + sequences % 2)
        self._starts, self._lengths = torch.zeros(size, dtype=torch.int64, device=device)

    def update_vocab(self, changes: list[tuple[int, int]]) -> None:
        self.head.replace(changes)

    def observe(self, rows: PrefilledRows) -> None:
        assert rows.embeddings is not None
        spans, positions = rows.spans, self._accelerator.upload(positions_of(rows.host_spans, rows.padded_rows))
        embeddings, hidden = pad_rows(rows.embeddings, rows.padded_rows), pad_rows(rows.hidden, rows.padded_rows)
        previous = hidden.roll(1, 0).index_copy_(0, spans.offset, self._last_hidden[spans.slot])
        self._last_hidden.index_copy_(0, spans.slot, hidden[spans.offset + spans.length - 1])
        self._mtp.update_cache(embeddings, previous, Batch(spans, self._model.rope.cos_sin(positions)))

    def propose(self, batch: DecodeBatch, depth: int) -> None:
        """Run the head over the accepted rows and the new token, and then once more for each further draft.

        The head's row at position p pairs token p with the model's hidden state of p - 1. Say a step ran positions 10
        to 13, and two of its three drafts were right. Then `num_accepted` is 3, and tokens 10 to 13 are final, the last
        being new. The first pass takes those four with the hidden states of 9 to 12, and its row 13 drafts token 14.
        """
        slot, num_accepted = batch.inputs.slot, batch.output.num_accepted
        rows = len(batch.output.tokens)
        # The first pass has the layout of `output.tokens`, with one more row for each sequence than the step had.
        spans = Spans.without_drafts(
            slot=slot,
            start=batch.step.start,
            length=torch.minimum(num_accepted + num_accepted.sign(), batch.step.room),  # A padding span stays empty.
            offset=batch.inputs.offset + self._arange[: len(slot)],
            max_query_len=batch.shape.max_query_len + 1,
            is_decode=True,
        )
        span, step = spans.row_index(rows)
        previous = batch.hidden_out[self._arange[:rows] - span - 1]
        previous.index_copy_(0, spans.offset, self._last_hidden[slot])
        last_row = spans.offset + num_accepted
        self._last_hidden.index_copy_(0, slot, previous[last_row])
        embeddings = self._model.embed(batch.output.tokens)
        first_pass = Batch(spans, self._model.rope.cos_sin(spans.start[span] + step))
        if depth == 0:
            self._mtp.update_cache(embeddings, previous, first_pass)
        else:
            self._draft(batch, self._mtp(embeddings, previous, first_pass)[last_row], depth)

    def _draft(self, batch: DecodeBatch, hidden: Tensor, depth: int) -> None:
        """Sample drafts, from the first pass's `hidden` [sequences, hidden]. Each later pass takes the last draft."""
        model, tables, slot, num_accepted = (
            self._model,
            self._state.sampling,
            batch.inputs.slot,
            batch.output.num_accepted,
        )
        assert tables is not None
        sequences = len(slot)
        # [depth, sequences]: the position before each draft, and whether it has a row. A padding span has none, and
        # nor has a position past the sequence's `max_len`, for which there is no page.
        ahead = num_accepted + self._arange[:depth, None]
        starts = torch.add(batch.step.start, ahead, out=self._starts[:depth, :sequences])
        lengths = self._lengths[:depth, :sequences].copy_(ahead < num_accepted.sign() * batch.step.room)
        cos_sin = model.rope.cos_sin(starts.flatten()).unflatten(0, (depth, -1))
        drafts: list[Tensor] = []
        for index in range(depth):
            spans = Spans.without_drafts(
                slot=slot,
                start=starts[index],
                length=lengths[index],
                offset=self._arange[:sequences],
                max_query_len=1,
                is_decode=True,
            )
            if drafts:
                hidden = self._mtp(model.embed(drafts[-1]), hidden, Batch(spans, cos_sin[index]))
            rows = SamplingRows(spans, columns=self.head.tokens)
            drafts.append(model.context.ops.sample(self.head.logits(hidden), tables, rows).clamp_(min=0))
        batch.drafts[:, :depth] = torch.stack(drafts, dim=1)
