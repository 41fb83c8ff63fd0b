"""Drafting with the checkpoint's own multi-token prediction (MTP) head, one token for each pass."""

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
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.pieces import pad_rows, positions_of
from tandem.worker.spec.draft_head import DraftHead
from tandem.worker.spec.drafter import PrefilledRows
from tandem.worker.state import State


class MtpDrafter:
    def __init__(
        self, model: Transformer, weights: MtpWeights, state: State, capacity: Capacity, accelerator: Accelerator
    ) -> None:
        self._model = model
        self._state = state
        self._accelerator = accelerator
        self._last_hidden = state.slots["mtp.last_hidden"]  # [slots, hidden], of the position before the next row
        self._mtp = MtpHead(model.context, weights, PagedKV(state.pages["mtp.kv"], state.page_table, first_key=1))
        self.head = DraftHead(model, capacity.draft_vocab_size, accelerator)
        self.allocated_bytes = sum(tensor.nbytes for tensor in tensors_in(self.head.matrix))

        sequences, device = max(count for count, _ in capacity.decode_shapes), accelerator.device
        self._count = torch.arange(max(capacity.max_query_len, capacity.depths[-1]) + 1, device=device)
        self._offsets = {w: torch.arange(sequences, device=device) * (w + 1) for _, w in capacity.decode_shapes}
        # An even pitch keeps each row aligned to 16 bytes; a kernel would compile again for one that is not.
        shape = (2, capacity.depths[-1], sequences + sequences % 2)
        self._starts, self._lengths = torch.zeros(shape, dtype=torch.int64, device=device)

    def update_vocab(self, changes: list[tuple[int, int]]) -> None:
        self.head.replace(changes)

    def observe(self, rows: PrefilledRows) -> None:
        assert rows.embeddings is not None
        spans, positions = rows.spans, self._accelerator.upload(positions_of(rows.pieces, rows.padded_rows))
        embeddings, hidden = pad_rows(rows.embeddings, rows.padded_rows), pad_rows(rows.hidden, rows.padded_rows)
        previous = hidden.roll(1, 0).index_copy_(0, spans.offset, self._last_hidden[spans.slot])
        self._last_hidden.index_copy_(0, spans.slot, hidden[spans.offset + spans.length - 1])
        self._mtp.update_cache(embeddings, previous, Batch(spans, self._model.rope.cos_sin(positions)))

    def propose(self, batch: DecodeBatch, depth: int) -> None:
        """The head's row at position p pairs token p with the model's hidden state of p - 1.

        Say a step ran positions 10 to 13, and two of its three drafts were right. Then `num_accepted` is 3 and tokens
        10 to 13 are final, the last being new. The first pass takes those four with the hidden states of 9 to 12,
        and its row 13 drafts token 14. Each later pass takes one draft with the head's own last output.
        """
        model, sequences, width = self._model, batch.sequences, batch.width + 1
        slot, start, room, num_accepted = batch.inputs.slot, batch.step.start, batch.step.room, batch.num_accepted
        offset = self._offsets[batch.width][:sequences]
        # [sequences, width, hidden]: the states of positions start - 1, start, ...
        previous = torch.cat((self._last_hidden[slot, None], batch.hidden_out.unflatten(0, (sequences, -1))), dim=1)
        self._last_hidden.index_copy_(0, slot, previous[batch.index, num_accepted])
        length = torch.minimum(num_accepted + num_accepted.sign(), room)  # a padding span stays empty
        spans = Spans(slot, start, length, offset, length, width, is_decode=True)
        rows = Batch(spans, model.rope.cos_sin((start[:, None] + self._count[:width]).flatten()))
        embeddings = model.embed(batch.tokens.flatten())  # [sequences * width, hidden]
        if depth == 0:
            self._mtp.update_cache(embeddings, previous.flatten(0, 1), rows)
            return

        hidden = self._mtp(embeddings, previous.flatten(0, 1), rows)[offset + num_accepted]  # [sequences, hidden]
        # [depth, sequences]: the position before each draft, and 1 or 0 rows there. Padding spans get none, and
        # nor do positions past a sequence's `max_len`, which have no page.
        ahead = num_accepted + self._count[:depth, None]
        starts = torch.add(start, ahead, out=self._starts[:depth, :sequences])
        lengths = self._lengths[:depth, :sequences].copy_(ahead < length.sign() * room)
        cos_sin = model.rope.cos_sin(starts.flatten()).unflatten(0, (depth, -1))
        assert self._state.sampling is not None
        drafts: list[Tensor] = []
        for step in range(depth):
            spans = Spans(slot, starts[step], lengths[step], batch.index, lengths[step], 1, is_decode=True)
            if drafts:
                hidden = self._mtp(model.embed(drafts[-1]), hidden, Batch(spans, cos_sin[step]))
            choice = SamplingRows(spans, columns=self.head.tokens)
            drafts.append(
                model.context.ops.sample(self.head.logits(hidden), self._state.sampling, choice).clamp_(min=0)
            )
        batch.drafts[:, :depth] = torch.stack(drafts, dim=1)
