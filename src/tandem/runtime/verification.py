"""A decode step's work on the device: gather, run the layers, sample, and commit what was accepted.

One rule serves sampling and verification. Every row samples its own token, with noise that depends on the seed and
the position alone, and a draft is accepted when it is that token. So drafts change the speed, never the text.

Nothing here reads a tensor on the host: running eagerly and recording a graph call the same functions.
"""

import torch
from torch import Tensor

from tandem.kernels.arguments import STOPS, SamplingRows, Spans
from tandem.model.batch import Batch
from tandem.model.network import Network
from tandem.runtime.decode_batch import CHAINED, DecodeBatch
from tandem.runtime.state import State


def verify(network: Network, state: State, batch: DecodeBatch) -> None:
    shard = network.parts.shard
    spans, tokens = _gather(state, batch)
    positions = (spans.start + state.rope_shift[spans.slot])[:, None] + batch.steps[:-1]
    residual = network.embed(tokens.flatten()).float() if shard.is_first else batch.incoming
    batch.outgoing.copy_(network(residual, Batch(spans, network.rope.turns(positions.flatten()))))
    state.settled.index_copy_(0, spans.slot, spans.start + spans.known)
    if shard.is_last:
        rows = SamplingRows(spans, tokens, batch.masks, batch.masked)
        sampled = network.parts.operations.sample(network.logits(batch.outgoing), state.sampling, rows)
        _commit(state, batch, spans, tokens, sampled.view_as(tokens))


def _gather(state: State, batch: DecodeBatch) -> tuple[Spans, Tensor]:
    slot, chained = batch.slot, batch.given_start == CHAINED
    start = torch.where(chained, state.position[slot], batch.given_start, out=batch.start)
    tokens = torch.where(chained[:, None], state.next_tokens[slot, : batch.width], batch.given_tokens)
    room = torch.clamp(state.limit[slot] - 1 - start, min=0, out=batch.room)
    length = torch.minimum(batch.wanted_length, room)
    known = torch.minimum(batch.wanted_known, length)
    # A span at position 0 owns nothing of what the slot held before.
    state.settled.index_copy_(0, slot, torch.minimum(state.settled[slot], start))
    return Spans(slot, start, length, batch.offset, known, batch.width, short=True), tokens


def _commit(state: State, batch: DecodeBatch, spans: Spans, tokens: Tensor, sampled: Tensor) -> None:
    """`tokens` and `sampled` are [sequences, width]; row i's sample belongs after its token."""
    assert state.sampling is not None
    slot, after, marks = spans.slot, batch.steps[1:], state.sampling.marks
    spoilt = (sampled < 0).any(1)
    following, open_ended = tokens.roll(-1, 1), after >= spans.known[:, None]
    produced = torch.where(open_ended, sampled.clamp(min=0), following)
    places = produced.add(slot[:, None], alpha=marks.shape[1])
    stops = (marks.view(-1)[places] & STOPS).bool() & open_ended
    ends = stops | (produced != following) | (after >= spans.length[:, None])
    taken = torch.minimum(ends.to(torch.uint8).argmax(1) + 1, spans.length, out=batch.taken)
    emitted = open_ended & (after <= taken[:, None])
    marks.view(-1).index_add_(0, places.flatten(), emitted.flatten().int())

    batch.spoilt.copy_(spoilt)
    batch.sequence.copy_(torch.cat((tokens[:, :1], produced), dim=1))
    state.position.index_copy_(0, slot, spans.start + taken)
    state.next_tokens[:, 0].index_copy_(0, slot, batch.sequence[batch.index, taken])
    state.limit.index_copy_(0, slot, state.limit[slot].masked_fill_(spoilt | (stops & emitted).any(1), 0))
