"""Puts the vision tower's output in place of a chunk's image placeholders."""

from dataclasses import replace

import torch
from torch import Tensor

from tandem.contracts.step import Chunk
from tandem.device.accelerator import Accelerator
from tandem.kernels.gemm import reference_gemm
from tandem.model.context import LayerContext
from tandem.model.vision import VisionTower
from tandem.model.weights import RankWeights
from tandem.worker.state import State
from tandem.worker.step.mrope import Grid


class ImageEmbedder:
    """Encodes each image once, when a chunk first reaches it, and keeps the result until the image's last chunk."""

    def __init__(self, context: LayerContext, weights: RankWeights, state: State, accelerator: Accelerator) -> None:
        self._vision = context.config.vision
        self._state = state
        self._accelerator = accelerator
        self._tower = None
        if weights.vision is not None and self._vision is not None:
            self._tower = VisionTower(
                self._vision,
                weights.vision,
                gemm=lambda x, matrix: reference_gemm(matrix).run(x)[0],
                all_reduce=lambda x: context.groups.all_reduce(x).sum(0),
            )
        self._unfinished: dict[int, dict[int, Tensor]] = {}
        """By slot and image index: the tower's output for an image that continues in the slot's next chunk."""

    def forget(self, slot: int) -> None:
        self._unfinished.pop(slot, None)

    def images_in(self, chunk: Chunk) -> dict[int, Grid]:
        """Return the images that have a placeholder in the chunk, by their index in the prompt."""
        return {
            index: (first, rows, columns)
            for index, (first, rows, columns) in enumerate(self._state.owners[chunk.slot].images)
            if first < chunk.start + len(chunk.tokens) and chunk.start < first + rows * columns
        }

    def overwrite(self, embeddings: Tensor, chunk: Chunk) -> None:
        """Replace the placeholders' rows in the chunk's `embeddings` [tokens, hidden]."""
        stop = chunk.start + len(chunk.tokens)
        earlier = self._unfinished.pop(chunk.slot, {})
        for index, (first, rows, columns) in self.images_in(chunk).items():
            features = self._encode(chunk.pixels[index], rows, columns) if index in chunk.pixels else earlier[index]
            low, high = max(first, chunk.start), min(first + rows * columns, stop)
            embeddings[low - chunk.start : high - chunk.start] = features[low - first : high - first]
            if first + rows * columns > stop:
                self._unfinished[chunk.slot] = {index: features}

    def rehearse(self, rows: int, columns: int) -> Tensor:
        """Encode a blank image of rows x columns tokens, to take as much memory as a real image would.

        Only the tower's first block runs. Every block needs the same memory, and all of them would take seconds.
        """
        assert self._tower is not None and self._vision is not None
        tower, side = self._tower, self._vision.patch_size * self._vision.merge_size
        one_block = VisionTower(replace(self._vision, depth=1), tower.weights, tower.gemm, tower.all_reduce)
        size = (rows * side, columns * side, 3)
        return one_block.encode(torch.zeros(size, dtype=torch.uint8, device=self._accelerator.device))

    def _encode(self, pixels: bytes, rows: int, columns: int) -> Tensor:
        assert self._tower is not None and self._vision is not None
        side = self._vision.patch_size * self._vision.merge_size
        image = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(rows * side, columns * side, 3)
        return self._tower.encode(image.to(self._accelerator.device))
