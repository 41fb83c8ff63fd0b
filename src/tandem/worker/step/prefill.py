"""Runs a plan's chunks through this rank's layers.

A prefill samples nothing. It fills the KV cache, the recurrent state and the drafter's state. Between pipeline stages
it travels as one float32 *message* [parts, rows, hidden]: the residual stream, then the taps so far, and then the
embeddings if the drafter needs those of an image.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tandem.contracts.drafter import drafter_spec
from tandem.contracts.request import Logprobs
from tandem.contracts.step import Chunk, SeqOutput
from tandem.device.accelerator import Accelerator
from tandem.kernels.metadata import Span
from tandem.model import forward_pass
from tandem.model.context import Batch
from tandem.model.forward_pass import ForwardPass
from tandem.model.transformer import Transformer
from tandem.worker.spec.drafter import Drafter, PrefilledRows
from tandem.worker.state import State
from tandem.worker.step import microbatch
from tandem.worker.step.images import ImageEmbedder
from tandem.worker.step.logprobs import score_tokens
from tandem.worker.step.mrope import rope_positions
from tandem.worker.step.prefill_graph import PrefillGraph
from tandem.worker.step.spans import chunk_spans, total_rows, upload_spans


class PrefillRunner:
    """Runs prefill steps on one rank: a short step as a graph, and a longer step eagerly."""

    def __init__(
        self, model: Transformer, images: ImageEmbedder, drafter: Drafter | None, state: State, accelerator: Accelerator
    ) -> None:
        self._model = model
        self._images = images
        self._drafter = drafter
        self._state = state
        self._accelerator = accelerator
        spec = drafter_spec(model.context.config, "float32")
        self._drafter_reads_embeddings = spec is not None and spec.reads_embeddings
        self.graphs: list[PrefillGraph] = []
        """Ascending by size."""

    def message_shape(self, chunks: list[Chunk]) -> tuple[int, int, int]:
        """Return the shape of the message that this stage receives."""
        parts = 1 + self._model.received_taps
        if self._sends_embeddings(chunks):
            parts += 1
        return parts, sum(len(chunk.tokens) for chunk in chunks), self._model.context.config.hidden_size

    def run(self, chunks: list[Chunk], message: Tensor | None) -> Tensor:
        """Run the chunks, from the previous stage's message if there is one.

        Returns the message for the next stage or, on the last stage, the rows to give to `outputs`.
        """
        model, host_spans = self._model, chunk_spans(chunks)
        spans = upload_spans(host_spans, self._accelerator)
        tokens = self._accelerator.upload(np.concatenate([chunk.tokens for chunk in chunks]))
        taps = torch.empty((len(model.taps), len(tokens), model.context.config.hidden_size), device=tokens.device)
        embeddings: Tensor | None = None
        if message is None:
            embeddings = model.embed(tokens)
            for chunk, span in zip(chunks, host_spans, strict=True):
                self._images.overwrite(embeddings[span.rows], chunk)
            residual = embeddings.to(torch.float32, copy=True)
        else:
            residual = message[0]
            taps[: model.received_taps] = message[1 : 1 + model.received_taps]
            if self._sends_embeddings(chunks):
                embeddings = message[-1].to(model.context.dtype)
        self._state.slot_state.state_len.index_copy_(0, spans.slot, spans.start + spans.length)

        batch = Batch(spans, self._cos_sin(chunks), taps)
        graph = next((graph for graph in self.graphs if graph.holds(host_spans)), None)
        if graph:
            hidden = graph.run(host_spans, residual, batch)
        else:
            forward = model.forward if self._needs_hidden_states(chunks) else model.update_cache
            hidden = self._run_eagerly(forward, host_spans, residual, batch)

        if not model.context.shard.is_last:
            return _message(hidden, taps, embeddings if self._sends_embeddings(chunks) else None)
        if self._drafter:
            if embeddings is None and self._drafter_reads_embeddings:
                embeddings = model.embed(tokens)
            padded_rows = graph.rows if graph else 0
            self._drafter.observe(PrefilledRows(host_spans, spans, embeddings, hidden, taps, padded_rows))
        return hidden

    def outputs(self, chunks: list[Chunk], hidden: Tensor) -> Callable[[], list[SeqOutput]]:
        """Start scoring the rows and checking for NaN. Call the returned function once the device has finished."""
        is_finite = self._accelerator.download(hidden.sum(1, dtype=torch.float32).isfinite())
        readers: list[tuple[Tensor, Callable[[], list[Logprobs]]]] = []
        for chunk, span in zip(chunks, chunk_spans(chunks), strict=True):
            read_scores: Callable[[], list[Logprobs]] = list
            if chunk.logprobs is not None:
                following = self._accelerator.upload([*chunk.tokens[1:], chunk.next_token])
                read_scores = score_tokens(self._model, self._accelerator, hidden[span.rows], following, chunk.logprobs)
            readers.append((is_finite[span.rows], read_scores))
        return lambda: [
            SeqOutput(finite=True, logprobs=read_scores()) if finite_rows.all() else SeqOutput(finite=False)
            for finite_rows, read_scores in readers
        ]

    def _needs_hidden_states(self, chunks: list[Chunk]) -> bool:
        """Return whether anything reads the last layer's output. If nothing does, most of that layer is skipped."""
        if not self._model.context.shard.is_last or self._drafter:
            return True
        return any(chunk.logprobs is not None for chunk in chunks)

    def _sends_embeddings(self, chunks: list[Chunk]) -> bool:
        """Return whether the message holds embeddings. The last stage can look up a text's, but not an image's."""
        return self._drafter_reads_embeddings and any(self._images.images_in(chunk) for chunk in chunks)

    def _run_eagerly(
        self, forward: Callable[[Tensor, Batch], ForwardPass], spans: list[Span], residual: Tensor, whole: Batch
    ) -> Tensor:
        context = self._model.context
        microbatches = microbatch.split(spans) if context.groups.overlaps else [spans]
        if len(microbatches) == 1:
            return forward_pass.run(context, forward(residual, whole))
        assert whole.taps is not None
        passes, first = [], 0
        for own_spans in microbatches:
            rows = slice(first, first + total_rows(own_spans))
            batch = Batch(upload_spans(own_spans, self._accelerator), whole.cos_sin[rows], whole.taps[:, rows])
            passes.append(forward(residual[rows], batch))
            first = rows.stop
        return torch.cat(forward_pass.interleave(context, passes))

    def _cos_sin(self, chunks: list[Chunk]) -> Tensor:
        positions = [
            rope_positions(self._state.owners[chunk.slot].images, chunk.start, chunk.start + len(chunk.tokens))
            for chunk in chunks
        ]
        return self._model.rope.cos_sin(self._accelerator.upload(np.concatenate(positions)))


def _message(residual: Tensor, taps: Tensor, embeddings: Tensor | None) -> Tensor:
    parts = [residual[None]]
    if len(taps):
        parts.append(taps)
    if embeddings is not None:
        parts.append(embeddings[None].float())
    return torch.cat(parts) if len(parts) > 1 else parts[0]
