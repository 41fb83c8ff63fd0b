"""The vision tower: patches, full attention with 2-D rope, then one token for each square of patches.

Tensor-parallel ranks each hold some heads and MLP columns. Apart from attention, work goes a slice of patches at a
time, so that a large image costs little more than its residual stream.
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
"""How many attention scores may exist at once on a device that has no fused kernel."""
_NORM_EPS = 1e-6
_ROPE_THETA = 10000.0
_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE]


class VisionTower:
    def __init__(
        self,
        config: VisionConfig,
        weights: dict[str, Any],
        gemm: Callable[[Tensor, Matrix], Tensor],
        all_reduce: Callable[[Tensor], Tensor],
    ) -> None:
        """`gemm(x, w)` is x times w transposed. `all_reduce` returns the sum over the tensor-parallel ranks."""
        self.config = config
        self.weights = weights
        self.gemm = gemm
        self.all_reduce = all_reduce
        self.dtype: torch.dtype = weights["patch_embed.proj.bias"].dtype
        self.head_dim = config.hidden_size // config.heads
        self.own_heads: int = weights["blocks.0.attn.qkv.weight"].outputs // (3 * self.head_dim)

    def encode(self, pixels: Tensor) -> Tensor:
        """uint8 [height, width, 3] to [tokens, the language model's width], row by row."""
        config = self.config
        grid = (pixels.shape[0] // config.patch_size, pixels.shape[1] // config.patch_size)
        places = self._places(grid, pixels.device)
        joined = config.merge_size**2
        step = max(VISION_SLICE_PATCHES // joined, 1) * joined
        slices = [slice(start, start + step) for start in range(0, len(places), step)]

        # float32, because the last blocks' outliers come close to float16's limit.
        stream = torch.empty(len(places), config.hidden_size, dtype=torch.float32, device=pixels.device)
        for part in slices:
            stream[part] = self._embed(pixels, places[part]) + self._position_embedding(places[part], grid)
        quarter = self.head_dim // 4
        frequencies = _ROPE_THETA ** -(torch.arange(quarter, dtype=torch.float32, device=pixels.device) / quarter)
        angles = (places[..., None] * frequencies).flatten(1)[:, None, None]  # [patches, 1, 1, head_dim / 2]
        cos, sin = angles.cos(), angles.sin()
        for index in range(config.depth):
            self._add_attention(stream, f"blocks.{index}", slices, cos, sin)
            for part in slices:
                normed = self._norm(stream[part], f"blocks.{index}.norm2")
                stream[part] += self._mlp(normed, f"blocks.{index}.mlp", "tanh")
        squares = (self._norm(stream[part], "merger.norm").view(-1, joined * config.hidden_size) for part in slices)
        return torch.cat([self._mlp(square, "merger", "none") for square in squares])

    def _places(self, grid: tuple[int, int], device: torch.device) -> Tensor:
        """Each patch's (row, column), in an order that keeps the patches of one token together."""
        merge = self.config.merge_size
        places = torch.cartesian_prod(torch.arange(grid[0], device=device), torch.arange(grid[1], device=device))
        return places.view(grid[0] // merge, merge, grid[1] // merge, merge, 2).transpose(1, 2).reshape(-1, 2)

    def _embed(self, pixels: Tensor, places: Tensor) -> Tensor:
        config, side = self.config, self.config.patch_size
        tiles = pixels.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)
        patches = tiles[places[:, 0], places[:, 1]].float() / 255  # [patches, side, side, 3]
        patches = (patches - patches.new_tensor(config.mean)) / patches.new_tensor(config.std)
        # The tower takes clips; a still image is the same frame repeated.
        frames = patches.permute(0, 3, 1, 2)[:, :, None].expand(-1, -1, config.temporal_patch_size, -1, -1)
        return self._linear(frames.flatten(1).to(self.dtype).contiguous(), "patch_embed.proj")

    def _position_embedding(self, places: Tensor, grid: tuple[int, int]) -> Tensor:
        """The learned square table, stretched bilinearly from corner to corner."""
        side = math.isqrt(self.config.position_embeddings)
        table = self.weights["pos_embed.weight"].dequantize(torch.float32).view(side, side, -1)
        y, x = (places[:, axis] * ((side - 1) / max(grid[axis] - 1, 1)) for axis in (0, 1))
        top, left = y.long(), x.long()
        bottom, right = (top + 1).clamp(max=side - 1), (left + 1).clamp(max=side - 1)
        upper, lower = (table[row, left].lerp(table[row, right], (x - left)[:, None]) for row in (top, bottom))
        return upper.lerp(lower, (y - top)[:, None])

    def _add_attention(self, stream: Tensor, block: str, slices: list[slice], cos: Tensor, sin: Tensor) -> None:
        qkv = stream.new_empty((len(stream), 3, self.own_heads, self.head_dim), dtype=self.dtype)
        for part in slices:
            projected = self._linear(self._norm(stream[part], f"{block}.norm1"), f"{block}.attn.qkv")
            projected = projected.unflatten(1, qkv.shape[1:])
            first, second = projected[:, :2].float().chunk(2, dim=-1)
            rotated = (first * cos[part] - second * sin[part], second * cos[part] + first * sin[part])
            qkv[part, :2] = torch.cat(rotated, dim=-1)
            qkv[part, 2] = projected[:, 2]
        query, key, value = qkv.permute(1, 2, 0, 3)[:, None]
        mixed = _attend(query, key, value)[0].transpose(0, 1)
        for part in slices:
            split = self.own_heads < self.config.heads
            stream[part] += self._linear(mixed[part].flatten(1).contiguous(), f"{block}.attn.proj", split)

    def _mlp(self, x: Tensor, module: str, approximate: str) -> Tensor:
        inner = functional.gelu(self._linear(x, f"{module}.linear_fc1"), approximate=approximate)
        width = x.shape[1] if module == "merger" else self.config.intermediate_size
        return self._linear(inner, f"{module}.linear_fc2", split=inner.shape[1] < width)

    def _linear(self, x: Tensor, module: str, split: bool = False) -> Tensor:
        """`split`: other ranks hold the rest of the inputs."""
        y = self.gemm(x, self.weights[f"{module}.weight"])
        return ((self.all_reduce(y) if split else y) + self.weights[f"{module}.bias"]).to(self.dtype)

    def _norm(self, x: Tensor, module: str) -> Tensor:
        weight, bias = self.weights[f"{module}.weight"], self.weights[f"{module}.bias"]
        return functional.layer_norm(x, x.shape[-1:], weight, bias, _NORM_EPS).to(self.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Over [1, heads, patches, dim], without ever holding the scores of all pairs."""
    try:
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(_FUSED):
            return functional.scaled_dot_product_attention(query, key, value)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # No fused kernel takes these shapes on this device.
        mixed = torch.empty_like(query)
        step = max(MAX_SCORES // key.shape[2], 1)
        for head in range(query.shape[1]):
            for start in range(0, query.shape[2], step):
                mixed[:, head, start : start + step] = functional.scaled_dot_product_attention(
                    query[:, head, start : start + step], key[:, head], value[:, head]
                )
        return mixed
