"""Implements the vision tower, which turns an image into embeddings for the language model.

The image is cut into patches. The patches pass through transformer blocks with full attention and 2-D rotary
embeddings. Then each square of neighbouring patches is merged into one token.

Each tensor-parallel rank holds some of the heads and MLP columns. All work except attention is done on one slice of
patches at a time, so a large image needs little memory beyond its residual stream.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tandem.contracts.model_config import VISION_SLICE_PATCHES, VisionConfig
from tandem.kernels.matrix import Matrix

MAX_SCORES = 2**24
"""The most attention scores that are held at once, on a device that has no fused attention kernel."""
_NORM_EPS = 1e-6
_ROPE_THETA = 10000.0
_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE]


class VisionTower:
    """One rank's part of the vision encoder. `weights` are keyed by their names in the checkpoint."""

    def __init__(
        self,
        config: VisionConfig,
        weights: dict[str, Any],
        gemm: Callable[[Tensor, Matrix], Tensor],
        all_reduce: Callable[[Tensor], Tensor],
    ) -> None:
        """`gemm(x, w)` must return x times w transposed, and `all_reduce` the sum over the tensor-parallel ranks."""
        self.config = config
        self.weights = weights
        self.gemm = gemm
        self.all_reduce = all_reduce
        self.dtype: torch.dtype = weights["patch_embed.proj.bias"].dtype
        self.head_dim = config.hidden_size // config.heads
        self.own_heads: int = weights["blocks.0.attn.qkv.weight"].outputs // (3 * self.head_dim)

    def encode(self, pixels: Tensor) -> Tensor:
        """Encode uint8 `pixels` [height, width, 3]. Returns embeddings [tokens, hidden], in reading order."""
        config = self.config
        grid = (pixels.shape[0] // config.patch_size, pixels.shape[1] // config.patch_size)
        coordinates = self._coordinates(grid, pixels.device)
        patches_per_token = config.merge_size**2
        step = max(VISION_SLICE_PATCHES // patches_per_token, 1) * patches_per_token
        slices = [slice(start, start + step) for start in range(0, len(coordinates), step)]

        # The residual stream is float32, because the last blocks' outliers come close to float16's limit.
        residual = torch.empty(len(coordinates), config.hidden_size, dtype=torch.float32, device=pixels.device)
        for part in slices:
            residual[part] = self._embed(pixels, coordinates[part]) + self._position_embedding(coordinates[part], grid)
        quarter = self.head_dim // 4
        frequencies = _ROPE_THETA ** -(torch.arange(quarter, dtype=torch.float32, device=pixels.device) / quarter)
        angles = (coordinates[..., None] * frequencies).flatten(1)[:, None, None]  # [patches, 1, 1, head_dim / 2]
        cos, sin = angles.cos(), angles.sin()
        for index in range(config.depth):
            self._add_attention(residual, f"blocks.{index}", slices, cos, sin)
            for part in slices:
                normed = self._norm(residual[part], f"blocks.{index}.norm2")
                residual[part] += self._mlp(normed, f"blocks.{index}.mlp", "tanh")
        squares = (
            self._norm(residual[part], "merger.norm").view(-1, patches_per_token * config.hidden_size)
            for part in slices
        )
        return torch.cat([self._mlp(square, "merger", "none") for square in squares])

    def _coordinates(self, grid: tuple[int, int], device: torch.device) -> Tensor:
        """Return each patch's (row, column), in an order that keeps the patches of one token together."""
        merge = self.config.merge_size
        coordinates = torch.cartesian_prod(torch.arange(grid[0], device=device), torch.arange(grid[1], device=device))
        return coordinates.view(grid[0] // merge, merge, grid[1] // merge, merge, 2).transpose(1, 2).reshape(-1, 2)

    def _embed(self, pixels: Tensor, coordinates: Tensor) -> Tensor:
        """Cut out the patches at these coordinates, normalise their colours, and project them to the hidden size."""
        config, side = self.config, self.config.patch_size
        tiles = pixels.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)
        patches = tiles[coordinates[:, 0], coordinates[:, 1]].float() / 255  # [patches, side, side, 3]
        patches = (patches - patches.new_tensor(config.mean)) / patches.new_tensor(config.std)
        # The tower expects video frames, so a still image is repeated.
        frames = patches.permute(0, 3, 1, 2)[:, :, None].expand(-1, -1, config.temporal_patch_size, -1, -1)
        return self._linear(frames.flatten(1).to(self.dtype).contiguous(), "patch_embed.proj")

    def _position_embedding(self, coordinates: Tensor, grid: tuple[int, int]) -> Tensor:
        """Return the patches' position embeddings. The learned square table is stretched bilinearly over the grid."""
        side = math.isqrt(self.config.position_embeddings)
        table = self.weights["pos_embed.weight"].dequantize(torch.float32).view(side, side, -1)
        y, x = (coordinates[:, axis] * ((side - 1) / max(grid[axis] - 1, 1)) for axis in (0, 1))
        top, left = y.long(), x.long()
        bottom, right = (top + 1).clamp(max=side - 1), (left + 1).clamp(max=side - 1)
        upper, lower = (table[row, left].lerp(table[row, right], (x - left)[:, None]) for row in (top, bottom))
        return upper.lerp(lower, (y - top)[:, None])

    def _add_attention(self, residual: Tensor, block: str, slices: list[slice], cos: Tensor, sin: Tensor) -> None:
        """Run one block's attention over all patches, and add the result to `residual` in place."""
        qkv = residual.new_empty((len(residual), 3, self.own_heads, self.head_dim), dtype=self.dtype)
        for part in slices:
            projected = self._linear(self._norm(residual[part], f"{block}.norm1"), f"{block}.attn.qkv")
            projected = projected.unflatten(1, qkv.shape[1:])
            first, second = projected[:, :2].float().chunk(2, dim=-1)
            rotated = (first * cos[part] - second * sin[part], second * cos[part] + first * sin[part])
            qkv[part, :2] = torch.cat(rotated, dim=-1)
            qkv[part, 2] = projected[:, 2]
        query, key, value = qkv.permute(1, 2, 0, 3)[:, None]
        mixed = _attend(query, key, value)[0].transpose(0, 1)
        split = self.own_heads < self.config.heads
        for part in slices:
            residual[part] += self._linear(mixed[part].flatten(1).contiguous(), f"{block}.attn.proj", split)

    def _mlp(self, x: Tensor, module: str, approximate: str) -> Tensor:
        inner = functional.gelu(self._linear(x, f"{module}.linear_fc1"), approximate=approximate)
        width = x.shape[1] if module == "merger" else self.config.intermediate_size
        return self._linear(inner, f"{module}.linear_fc2", split=inner.shape[1] < width)

    def _linear(self, x: Tensor, module: str, split: bool = False) -> Tensor:
        """Apply a linear layer with its bias. Set `split` if each rank holds only some of the inputs."""
        y = self.gemm(x, self.weights[f"{module}.weight"])
        if split:
            y = self.all_reduce(y)
        return (y + self.weights[f"{module}.bias"]).to(self.dtype)

    def _norm(self, x: Tensor, module: str) -> Tensor:
        weight, bias = self.weights[f"{module}.weight"], self.weights[f"{module}.bias"]
        return functional.layer_norm(x, x.shape[-1:], weight, bias, _NORM_EPS).to(self.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute full attention over [1, heads, patches, dim], without holding the scores of all pairs at once."""
    try:
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(_FUSED):
            return functional.scaled_dot_product_attention(query, key, value)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # No fused kernel takes these shapes on this device.
        return _attend_in_slices(query, key, value)


def _attend_in_slices(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute attention for one head and a slice of queries at a time, with at most `MAX_SCORES` scores in memory."""
    mixed = torch.empty_like(query)
    step = max(MAX_SCORES // key.shape[2], 1)
    for head in range(query.shape[1]):
        for start in range(0, query.shape[2], step):
            mixed[:, head, start : start + step] = functional.scaled_dot_product_attention(
                query[:, head, start : start + step], key[:, head], value[:, head]
            )
    return mixed
