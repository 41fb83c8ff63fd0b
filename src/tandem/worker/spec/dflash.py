"""Drafting with a DFlash2 draft model, a whole block for each pass."""

from itertools import accumulate

import torch

from tandem.contracts.step import Capacity, pages_for
from tandem.device.accelerator import Accelerator
from tandem.kernels.metadata import PagedKV, Spans
from tandem.model.context import Batch, LayerContext
from tandem.model.dflash import DFlashModel
from tandem.model.linear import Linear
from tandem.model.rope import Rope
from tandem.model.transformer import Transformer
from tandem.model.weights import DFlashWeights
from tandem.worker.checksum import tensors_in
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.pieces import Piece, pad_rows, positions_of, upload_spans
from tandem.worker.spec.draft_head import DraftHead
from tandem.worker.spec.drafter import PrefilledRows
from tandem.worker.state import State


class DFlashDrafter:
    """Whole on every rank of the last stage, so that drafting exchanges only one embedding for each sequence."""

    def __init__(
        self,
        target: Transformer,
        context: LayerContext,
        weights: DFlashWeights,
        state: State,
        capacity: Capacity,
        accelerator: Accelerator,
    ) -> None:
        """`context` has the draft model's own kernels and activation type."""
        assert context.config.dflash is not None
        config, device = context.config.dflash, accelerator.device
        self._config, self._ops = config, context.ops
        self._target = target
        self._state = state
        self._accelerator = accelerator
        self._rope = Rope(config.rope, device)
        # A slot's page table goes round and round its own ring, so the paged kernels serve unchanged.
        rings = [state.slots[f"dflash.layers.{index}.kv"] for index in range(config.layers)]
        slots, ring_pages = rings[0].shape[:2]
        turns = torch.arange(pages_for(capacity.max_model_len + config.block_size), device=device) % ring_pages
        table = (torch.arange(slots, device=device)[:, None] * ring_pages + turns).int()
        caches = [PagedKV(ring.flatten(0, 1), table, window=config.window) for ring in rings]
        self.model = DFlashModel(context, weights, config.heads, caches)
        self._projection = Linear(context, weights.hidden_projection, decode_only=True)
        self._codebooks = weights.predecessor_codebook.data, weights.successor_codebook.data
        self._head = DraftHead(target, capacity.draft_vocab_size, accelerator)
        self.allocated_bytes = sum(tensor.nbytes for tensor in tensors_in(self._head.matrix))

        self._mask = target.embed(accelerator.upload([config.mask_token_id])).float()
        self._count = torch.arange(max(capacity.max_query_len, config.block_size), device=device)
        self._offsets = torch.arange(capacity.max_num_seqs, device=device) * config.block_size

    def update_vocab(self, changes: list[tuple[int, int]]) -> None:
        self._head.replace(changes)

    def observe(self, rows: PrefilledRows) -> None:
        """Only each piece's last window: nothing will look further back, and the ring holds no more."""
        pieces, taps = [], []
        for piece, stop in zip(rows.pieces, accumulate(piece.length for piece in rows.pieces), strict=True):
            length = min(piece.length, self._config.window)
            pieces.append(Piece(piece.slot, piece.start + piece.length - length, length))
            taps.append(rows.taps[:, stop - length : stop])
        cos_sin = self._rope.cos_sin(self._accelerator.upload(positions_of(pieces, rows.padded_rows)))
        batch = Batch(upload_spans(pieces, self._accelerator), cos_sin)
        joined = taps[0] if len(taps) == 1 else torch.cat(taps, dim=1)
        self.model.update_cache(pad_rows(joined, rows.padded_rows), batch)

    def propose(self, batch: DecodeBatch, depth: int) -> None:
        """Say a step ran positions 10 to 17, and accepted three rows. Those join the context, which now ends at 12.

        The block is the new token at 13 and masks at 14 to 20, each of which drafts its own position.
        """
        slot, start, accepted = batch.inputs.slot, batch.step.start, batch.num_accepted.clone()
        spans = Spans(slot, start, accepted, batch.offset, accepted, batch.width, is_decode=True)
        self.model.update_cache(batch.taps, self._batch(spans))
        if depth == 0:
            return

        block, anchors = self._config.block_size, self._state.slot_state.next_tokens[slot, 0]
        length = accepted.sign() * block  # a padding span stays empty
        spans = Spans(slot, start + accepted, length, self._offsets[: len(slot)], length, block, is_decode=True)
        embeddings = self._mask.repeat(len(slot) * block, 1)
        embeddings[::block] = self._target.embed(anchors)
        hidden = self.model(embeddings, self._batch(spans))
        logits = self._head.logits(hidden.to(self._target.context.dtype))
        candidates = self._ops.top_k(logits, self._config.selector_top_k)
        assert self._state.sampling is not None
        batch.drafts[:, :depth] = self._ops.select_drafts(
            candidates, self._projection(hidden, True), *self._codebooks, anchors, self._state.sampling, spans, depth
        )

    def _batch(self, spans: Spans) -> Batch:
        return Batch(spans, self._rope.cos_sin((spans.start[:, None] + self._count[: spans.width]).flatten()))
