"""Running a plan's chunks."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tandem.contracts.drafter import drafter_spec
from tandem.contracts.request import Logprobs
from tandem.contracts.step import Chunk, SeqOutput
from tandem.device.accelerator import Accelerator
from tandem.model import forward_pass
from tandem.model.context import Batch
from tandem.model.forward_pass import ForwardPass
from tandem.model.transformer import Transformer
from tandem.model.vision import VisionTower
from tandem.worker import microbatch
from tandem.worker.logprobs import score_tokens
from tandem.worker.mrope import rope_positions
from tandem.worker.pieces import upload_spans
from tandem.worker.prefill_graph import PrefillGraph
from tandem.worker.spec.drafter import Drafter, PrefilledRows
from tandem.worker.state import State


class PrefillRunner:
    def __init__(
        self,
        model: Transformer,
        tower: VisionTower | None,
        drafter: Drafter | None,
        state: State,
        accelerator: Accelerator,
    ) -> None:
        self._drafter = drafter
        spec = drafter_spec(model.context.config, "float32")
        self._reads_embeddings = spec is not None and spec.reads_embeddings
        self._model = model
        self._tower = tower
        self._state = state
        self._accelerator = accelerator
        self.graphs: list[PrefillGraph] = []
        """Smallest first."""
        self._features: dict[int, dict[int, Tensor]] = {}
        """By slot and image: the tower's output, for an image that goes on into the next chunk."""

    def forget(self, slot: int) -> None:
        self._features.pop(slot, None)

    def message_shape(self, chunks: list[Chunk]) -> tuple[int, int, int]:
        """What this stage receives: the residual stream, the taps so far, and perhaps the embeddings."""
        count = 1 + self._model.received_taps + self._passes_embeddings(chunks)
        return count, sum(len(chunk.tokens) for chunk in chunks), self._model.context.config.hidden_size

    def run(self, chunks: list[Chunk], message: Tensor | None) -> Tensor:
        """From the previous stage's message to this stage's, or on the last stage to the rows for `outputs`."""
        model, [pieces] = self._model, microbatch.split(chunks, overlap=False)
        spans = upload_spans(pieces, self._accelerator)
        tokens = self._accelerator.upload(np.concatenate([chunk.tokens for chunk in chunks]))
        taps = torch.empty((len(model.taps), *self.message_shape(chunks)[1:]), device=tokens.device)
        embeddings: Tensor | None
        if message is None:
            embeddings = self._embed(tokens, chunks)
            residual = embeddings.to(torch.float32, copy=True)
        else:
            embeddings = message[-1].to(model.context.dtype) if self._passes_embeddings(chunks) else None
            residual = message[0]
            taps[: model.received_taps] = message[1 : 1 + model.received_taps]
        self._state.slot_state.state_len.index_copy_(0, spans.slot, spans.start + spans.length)

        batch = Batch(spans, self._cos_sin(chunks), taps)
        if graph := next((graph for graph in self.graphs if graph.holds(pieces)), None):
            out = graph.run(pieces, residual, batch)
        elif model.context.shard.is_last and not self._drafter and all(chunk.logprobs is None for chunk in chunks):
            return self._forward(model.update_cache, chunks, residual, batch)
        else:
            out = self._forward(model.forward, chunks, residual, batch)
        if not model.context.shard.is_last:
            passed = [embeddings[None].float()] if embeddings is not None and self._passes_embeddings(chunks) else []
            return torch.cat((out[None], taps, *passed)) if passed or model.taps else out[None]
        if self._drafter:
            if embeddings is None and self._reads_embeddings:
                embeddings = model.embed(tokens)
            self._drafter.observe(PrefilledRows(pieces, spans, embeddings, out, taps, graph.rows if graph else 0))
        return out

    def outputs(self, chunks: list[Chunk], hidden: Tensor) -> Callable[[], list[SeqOutput]]:
        """Where no log-probabilities are wanted, `hidden` may be any rows that a fault would have reached."""
        finite = self._accelerator.download(hidden.sum(1, dtype=torch.float32).isfinite())
        readers, offsets = [], [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
        for chunk, first, stop in zip(chunks, offsets, offsets[1:], strict=False):
            scores: Callable[[], list[Logprobs]] | None = None
            if chunk.logprobs is not None:
                following = self._accelerator.upload([*chunk.tokens[1:], chunk.next_token])
                scores = score_tokens(self._model, self._accelerator, hidden[first:stop], following, chunk.logprobs)
            readers.append((finite[first:stop], scores))
        return lambda: [
            SeqOutput(True, logprobs=scores() if scores else []) if rows.all() else SeqOutput(False)
            for rows, scores in readers
        ]

    def _passes_embeddings(self, chunks: list[Chunk]) -> bool:
        """The last stage can look up a text's embeddings for its drafter, but not an image's."""
        return self._reads_embeddings and any(self._images(chunk) for chunk in chunks)

    def _forward(
        self, forward: Callable[[Tensor, Batch], ForwardPass], chunks: list[Chunk], residual: Tensor, whole: Batch
    ) -> Tensor:
        context = self._model.context
        microbatches = microbatch.split(chunks, context.groups.overlaps)
        if len(microbatches) == 1:
            return forward_pass.run(context, forward(residual, whole))
        assert whole.taps is not None
        rows = [sum(piece.length for piece in pieces) for pieces in microbatches]
        spans = [upload_spans(pieces, self._accelerator) for pieces in microbatches]
        batches = map(Batch, spans, whole.cos_sin.split(rows), whole.taps.split(rows, dim=1))
        return torch.cat(forward_pass.interleave(context, list(map(forward, residual.split(rows), batches))))

    def _embed(self, tokens: Tensor, chunks: list[Chunk]) -> Tensor:
        offsets = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
        embeddings = self._model.embed(tokens)
        for chunk, offset in zip(chunks, offsets, strict=False):
            stop = chunk.start + len(chunk.tokens)
            carried, self._features[chunk.slot] = self._features.get(chunk.slot, {}), {}
            for index, (first, rows, columns) in self._images(chunk).items():
                features = self._encode(chunk.pixels[index], rows, columns) if index in chunk.pixels else carried[index]
                low, high = max(first, chunk.start), min(first + rows * columns, stop)
                shift = offset - chunk.start
                embeddings[shift + low : shift + high] = features[low - first : high - first]
                if first + rows * columns > stop:
                    self._features[chunk.slot][index] = features
        return embeddings

    def _encode(self, pixels: bytes, rows: int, columns: int) -> Tensor:
        vision = self._model.context.config.vision
        assert self._tower is not None and vision is not None
        side = vision.patch_size * vision.merge_size
        image = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(rows * side, columns * side, 3)
        return self._tower.encode(image.to(self._accelerator.device))

    def _images(self, chunk: Chunk) -> dict[int, tuple[int, int, int]]:
        return {
            index: (first, rows, columns)
            for index, (first, rows, columns) in enumerate(self._state.owners[chunk.slot].images)
            if first < chunk.start + len(chunk.tokens) and chunk.start < first + rows * columns
        }

    def _cos_sin(self, chunks: list[Chunk]) -> Tensor:
        positions = [
            rope_positions(self._state.owners[c.slot].images, c.start, c.start + len(c.tokens)) for c in chunks
        ]
        return self._model.rope.cos_sin(self._accelerator.upload(np.concatenate(positions)))
