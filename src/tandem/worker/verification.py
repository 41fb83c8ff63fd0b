"""A decode step's work on the device: gather, run the layers, sample, and commit what was accepted.

One rule serves sampling and verification. Every row samples its own token, with noise that depends on the seed and
the position alone, and a draft is accepted when it is that token. So drafts change the speed, never the text.

Nothing here reads a tensor on the host: running eagerly and recording a graph call the same functions.
"""

from tandem.kernels.metadata import SamplingRows, Spans
from tandem.model.context import Batch
from tandem.model.transformer import Transformer
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.state import State


def verify(model: Transformer, state: State, batch: DecodeBatch) -> None:
    shard, ops, slot, step = model.context.shard, model.context.ops, batch.inputs.slot, batch.step
    ops.prepare_decode(state.slot_state, batch.inputs, step)
    spans = Spans(slot, step.start, step.length, batch.offset, step.num_verified, batch.width, is_decode=True)
    residual = model.embed(step.tokens.flatten()).float() if shard.is_first else batch.recv_hidden
    batch.hidden_out.copy_(model(residual, Batch(spans, model.rope.cos_sin(step.positions.flatten()))))
    state.slot_state.state_len.index_copy_(0, slot, step.start + step.num_verified)
    if state.sampling is not None:
        rows = SamplingRows(spans, step.tokens, batch.masks, batch.masked)
        sampled = ops.sample(model.logits(batch.hidden_out), state.sampling, rows).view_as(step.tokens)
        ops.accept_drafts(state.slot_state, slot, step, sampled, state.sampling.token_counts, batch.result)
