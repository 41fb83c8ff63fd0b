"""Runs a plan's decodes, eagerly or by replaying graphs.

One rule serves both sampling and verification. Every row samples a token, with noise that depends only on the seed and
the position. A draft is accepted when it equals the token that the row before it sampled. So drafts never change the
distribution of the text. Where the kernels are batch-invariant, they do not change a seeded text either.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec
import torch
from torch import Tensor

from tandem.contracts.request import Logprobs
from tandem.contracts.step import Capacity, Decode, DecodeShape, SeqOutput
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import Graph, GraphCapturer
from tandem.kernels.metadata import SamplingRows
from tandem.model import forward_pass
from tandem.model.context import Batch
from tandem.model.screened_head import ScreenedHead, needs_every_logit
from tandem.model.transformer import Transformer
from tandem.worker.spec.drafter import Drafter
from tandem.worker.state import State
from tandem.worker.step.decode_batch import DecodeBatch, row_offsets
from tandem.worker.step.logprobs import score_tokens


class DecodeRunner:
    """Runs decode steps on one rank, in two halves: the layers, and then sampling and drafting.

    The halves are separate graphs for two reasons. Grammar masks can arrive between them. And Intel's driver blocks the
    host when it replays a graph that is still running, which never happens to two graphs that alternate.
    """

    def __init__(
        self,
        model: Transformer,
        screened_head: ScreenedHead | None,
        drafter: Drafter | None,
        state: State,
        capacity: Capacity,
        accelerator: Accelerator,
    ) -> None:
        context = model.context
        self._model = model
        self.screened_head = screened_head
        self._drafter = drafter
        self._state = state
        self._accelerator = accelerator
        self._capacity = capacity
        hidden_dtype = context.dtype if context.shard.is_last else torch.float32
        most_rows = max(shape.rows for shape in capacity.decode_shapes)
        taps = torch.zeros((len(model.taps), most_rows, context.config.hidden_size), device=accelerator.device)
        self.batches = {
            shape: DecodeBatch(shape, capacity.depths[-1], context.config, hidden_dtype, taps, accelerator)
            for shape in capacity.decode_shapes
        }
        self.graphs: dict[tuple[DecodeShape, int | None], Graph] = {}
        """Each shape's graph of the layers, under the depth None, and its graph of sampling for each depth."""

    def depths(self, shape: DecodeShape) -> tuple[int, ...]:
        """Return the draft depths that this shape supports. There are none on pipeline stages that do not sample."""
        if self._state.sampling is None:
            return ()
        return self._capacity.depths_for(shape.sequences)

    def load(self, decodes: list[Decode], shape: DecodeShape | None = None) -> DecodeBatch:
        """Write the decodes into the batch of `shape`, or of the smallest shape that holds them."""
        shape = shape or self._capacity.shape_for([decode.query_len for decode in decodes])
        assert shape is not None, "no decode shape holds this plan"
        self.batches[shape].load(decodes, self._state.scratch_slot)
        return self.batches[shape]

    def forward(self, batch: DecodeBatch) -> None:
        """Run the layers on a loaded batch."""
        if graph := self.graphs.get((batch.shape, None)):
            graph.replay()
        else:
            self._forward(batch)

    def sample(self, batch: DecodeBatch, depth: int) -> None:
        """Sample after `forward`, accept the drafts that were right, and make `depth` new drafts."""
        if head := self._screened_head_for(batch):
            if batch.has_masks or any(needs_every_logit(self._state.owners[slot].sampling) for slot in batch.slots):
                head.score_all(batch.hidden_out)
            else:
                head.screen(batch.hidden_out)
        if graph := self.graphs.get((batch.shape, depth)):
            graph.replay()
        else:
            self._sample(batch, depth)

    def run(self, batch: DecodeBatch, depth: int) -> None:
        """Run this stage's whole part of a step, with no pause for masks."""
        self.forward(batch)
        if self._state.sampling:
            self.sample(batch, depth)

    def capture(self, capturer: GraphCapturer, shape: DecodeShape) -> None:
        """Capture a shape's graphs. They record the same functions that an eager step calls."""
        batch = self.batches[shape]
        self.graphs[shape, None] = capturer.capture(partial(self._forward, batch))
        for depth in self.depths(shape):
            self.graphs[shape, depth] = capturer.capture(partial(self._sample, batch, depth))

    def discard(self, shape: DecodeShape) -> None:
        """Free a shape's graphs. Its steps then run eagerly."""
        self.graphs = {key: graph for key, graph in self.graphs.items() if key[0] != shape}

    def outputs(self, batch: DecodeBatch, decodes: list[Decode], depth: int) -> Callable[[], list[SeqOutput]]:
        """Start copying the step's results to the host. Call the returned function once the device has finished."""
        on_host = self._accelerator.download(batch.output_buffer)
        read_logprobs = self._score(batch, decodes)

        def read() -> list[SeqOutput]:
            outputs = batch.read(decodes, on_host.tolist(), depth)
            for index, logprobs in read_logprobs().items():
                outputs[index] = msgspec.structs.replace(
                    outputs[index], logprobs=logprobs[: len(outputs[index].tokens)]
                )
            return outputs

        return read

    def _score(self, batch: DecodeBatch, decodes: list[Decode]) -> Callable[[], dict[int, list[Logprobs]]]:
        """Start scoring the sampled tokens of the decodes that ask for log-probabilities.

        The returned function gives each such decode's scores, by the decode's index, from its last known row on.
        """
        rows: list[int] = []
        token_entries: list[int] = []
        wanted: dict[int, tuple[slice, int]] = {}
        for index, (decode, offset) in enumerate(zip(decodes, row_offsets(decodes), strict=False)):
            alternatives = self._state.owners[decode.slot].sampling.logprobs
            if alternatives is None:
                continue
            own_rows = range(offset + decode.num_known - 1, offset + decode.query_len)
            wanted[index] = slice(len(rows), len(rows) + len(own_rows)), alternatives
            rows += own_rows
            token_entries += [row + index + 1 for row in own_rows]
        if not wanted:
            return dict
        row_index, token_index = self._accelerator.upload([rows, token_entries])
        most = max(alternatives for _, alternatives in wanted.values())
        hidden, tokens = batch.hidden_out[row_index], batch.output.tokens[token_index]
        read_scores = score_tokens(self._model, self._accelerator, hidden, tokens, most)

        def read() -> dict[int, list[Logprobs]]:
            scores = read_scores()
            return {
                index: [replace(score, top=score.top[:alternatives]) for score in scores[own]]
                for index, (own, alternatives) in wanted.items()
            }

        return read

    def _screened_head_for(self, batch: DecodeBatch) -> ScreenedHead | None:
        """Return the screened head, if there is one and it has room for the batch. Many rows rescore many tokens."""
        head = self.screened_head
        return head if head and batch.shape.rows <= len(head.logits) else None

    def _logits(self, batch: DecodeBatch) -> Tensor:
        if head := self._screened_head_for(batch):
            return self._model.context.all_gather(head.rescore(batch.hidden_out))
        return self._model.logits(batch.hidden_out)

    def _forward(self, batch: DecodeBatch) -> None:
        model, slot_state, step = self._model, self._state.slot_state, batch.step
        model.context.ops.prepare_decode(slot_state, batch.inputs, step)
        residual = model.embed(step.tokens).float() if model.context.shard.is_first else batch.hidden_in
        rows = Batch(batch.spans(), model.rope.cos_sin(step.positions), batch.taps)
        batch.hidden_out.copy_(forward_pass.run(model.context, model.forward(residual, rows)))
        slot_state.state_len.index_copy_(0, batch.inputs.slot, step.start + step.num_known)

    def _sample(self, batch: DecodeBatch, depth: int) -> None:
        slot_state, tables, ops = self._state.slot_state, self._state.sampling, self._model.context.ops
        assert tables is not None
        rows = SamplingRows(batch.spans(), batch.step.tokens, batch.masks, batch.masked)
        sampled = ops.sample(self._logits(batch), tables, rows)
        ops.accept_drafts(slot_state, batch.inputs, batch.step, sampled, tables.token_counts, batch.output)
        if self._drafter is None:
            return
        self._drafter.propose(batch, depth)
        if depth:
            slot_state.next_tokens[:, 1 : depth + 1].index_copy_(0, batch.inputs.slot, batch.drafts[:, :depth])
