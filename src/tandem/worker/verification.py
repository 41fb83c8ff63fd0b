"""A decode step's work on the device: gather, run the layers, sample, and commit what was accepted.

One rule serves sampling and verification. Every row samples its own token, with noise that depends on the seed and
the position alone, and a draft is accepted when it is that token. So drafts change the speed, never the text.

Nothing here reads a tensor on the host: running eagerly and recording a graph call the same functions.
"""

from tandem.kernels.metadata import SamplingRows, Spans
from tandem.model.context import Batch
from tandem.model.transformer import Network
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.state import State


def verify(network: Network, state: State, batch: DecodeBatch) -> None:
    shard, operations, slot, step = network.parts.shard, network.parts.operations, batch.orders.slot, batch.step
    operations.open_step(state.ledger, batch.orders, step)
    spans = Spans(slot, step.start, step.length, batch.offset, step.known, batch.width, short=True)
    residual = network.embed(step.tokens.flatten()).float() if shard.is_first else batch.incoming
    batch.outgoing.copy_(network(residual, Batch(spans, network.rope.turns(step.positions.flatten()))))
    state.ledger.settled.index_copy_(0, slot, step.start + step.known)
    if state.sampling is not None:
        rows = SamplingRows(spans, step.tokens, batch.masks, batch.masked)
        sampled = operations.sample(network.logits(batch.outgoing), state.sampling, rows).view_as(step.tokens)
        operations.close_step(state.ledger, slot, step, sampled, state.sampling.marks, batch.report)
