"""Drafts with a DFlash2 draft model, a whole block for each pass."""

import torch

from tandem.contracts.step import Capacity, pages_for
from tandem.device.accelerator import Accelerator
from tandem.kernels.metadata import PagedKV, Spans
from tandem.model.context import Batch, LayerContext
from tandem.model.dflash import DFlashModel
from tandem.model.linear import Linear
from tandem.model.rope import Rope
from tandem.model.transformer import Transformer
from tandem.model.weights import RankWeights
from tandem.worker.spec.candidate_head import CandidateHead
from tandem.worker.spec.drafter import PrefilledRows
from tandem.worker.state import State
from tandem.worker.step.decode_batch import DecodeBatch
from tandem.worker.step.spans import pack, pad_rows, positions_of, upload_spans


class DFlashDrafter:
    """Drafts with a DFlash2 model.

    Tensor parallel splits the draft model's layers as it splits the model's. Each rank then finds the best candidates
    in its own part of the vocabulary, so the ranks exchange those few candidates and no logits.
    """

    allocated_bytes = 0

    def __init__(
        self,
        target: Transformer,
        context: LayerContext,
        rank_weights: RankWeights,
        state: State,
        capacity: Capacity,
        accelerator: Accelerator,
    ) -> None:
        """`context` has the draft model's own kernels and activation type."""
        config, weights, device = context.config.dflash, rank_weights.dflash, accelerator.device
        assert config is not None and weights is not None and context.shard.draft is not None
        self._config, self._ops = config, context.ops
        self._target = target
        self._state = state
        self._accelerator = accelerator
        self._rope = Rope(config.rope, device)
        # A slot's page table repeats the pages of its own ring, so the paged kernels work on a ring unchanged.
        rings = [state.slots[f"dflash.layers.{index}.kv"] for index in range(config.layers)]
        slots, ring_pages = rings[0].shape[:2]
        turns = torch.arange(pages_for(capacity.max_model_len + config.block_size), device=device) % ring_pages
        table = (torch.arange(slots, device=device)[:, None] * ring_pages + turns).int()
        caches = [PagedKV(ring.flatten(0, 1), table, window=config.window) for ring in rings]
        self.model = DFlashModel(context, weights, context.shard.draft, caches)
        self._projection = Linear(context, weights.hidden_projection, decode_only=True)
        self._codebooks = weights.predecessor_codebook.data, weights.successor_codebook.data
        self._head = CandidateHead(target, rank_weights.low_bit_head, context.ops.top_k, config.selector_top_k)

        self._mask = target.embed(accelerator.upload([config.mask_token_id])).float()
        self._block_steps = torch.arange(config.block_size, device=device)
        self._block_offsets = torch.arange(capacity.max_num_seqs, device=device) * config.block_size

    def update_vocab(self, changes: list[tuple[int, int]]) -> None:
        """Do nothing. DFlash2 drafts over the whole vocabulary, which never changes."""

    def observe(self, rows: PrefilledRows) -> None:
        """Add only the last window of each span to the context. No draft looks further back, nor has the ring room."""
        runs, taps = [], []
        for span in rows.host_spans:
            skipped = max(span.length - self._config.window, 0)
            runs.append((span.slot, span.start + skipped, span.length - skipped))
            taps.append(rows.taps[:, span.offset + skipped : span.offset + span.length])
        spans = pack(runs)
        cos_sin = self._rope.cos_sin(self._accelerator.upload(positions_of(spans, rows.padded_rows)))
        batch = Batch(upload_spans(spans, self._accelerator), cos_sin)
        joined = taps[0] if len(taps) == 1 else torch.cat(taps, dim=1)
        self.model.update_cache(pad_rows(joined, rows.padded_rows), batch)

    def propose(self, batch: DecodeBatch, depth: int) -> None:
        """Add the accepted rows to the context, and draft from one block for each sequence.

        Say a step ran positions 10 to 17, and accepted three rows. The context then ends at 12. The block is the new
        token at 13 and mask tokens at 14 to 20, each of which drafts the token at its own position.
        """
        slot, start, accepted = batch.inputs.slot, batch.step.start, batch.output.num_accepted
        context = Spans.without_drafts(
            slot=slot,
            start=start,
            length=accepted,
            offset=batch.inputs.offset,
            max_query_len=batch.shape.max_query_len,
            is_decode=True,
        )
        span, step = context.row_index(batch.shape.rows)
        self.model.update_cache(batch.taps, Batch(context, self._rope.cos_sin(start[span] + step)))
        if depth == 0:
            return

        block, anchors = self._config.block_size, self._state.slot_state.next_tokens[slot, 0]
        spans = Spans.without_drafts(
            slot=slot,
            start=start + accepted,
            length=accepted.sign() * block,  # A padding span stays empty.
            offset=self._block_offsets[: len(slot)],
            max_query_len=block,
            is_decode=True,
        )
        embeddings = self._mask.repeat(len(slot) * block, 1)
        embeddings[::block] = self._target.embed(anchors)
        positions = (spans.start[:, None] + self._block_steps).flatten()
        hidden = self.model(embeddings, Batch(spans, self._rope.cos_sin(positions)))
        candidates = self._head.candidates(hidden.to(self._target.context.dtype))
        projected = self._projection(hidden, is_decode=True)
        assert self._state.sampling is not None
        batch.drafts[:, :depth] = self._ops.select_drafts(
            candidates, projected, *self._codebooks, anchors, self._state.sampling, spans, depth
        )
