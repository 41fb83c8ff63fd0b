"""Takes GGUF's quantised blocks apart into codes, scales and offsets, without changing any weight's level.

The common types are decoded with PyTorch on the rank's device, because a large model has billions of weights. The
types with a codebook are decoded by the gguf package on the CPU, which is slower.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from tandem.checkpoint.gguf.block_types import BLOCK_TYPES
from tandem.checkpoint.quant_format import GRIDS
from tandem.kernels.grid import nearest_codes


class Decoded(NamedTuple):
    """Weights as `level * scale + offset`. A code is its level's index among the levels of the device format."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None


def decode(type_name: str, rows: Tensor) -> Decoded:
    """Decode uint8 [rows, bytes] to uint8 codes [rows, inputs], and float32 scales and offsets [rows, groups]."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    codes, scales, offsets = _DECODERS[type_name](rows.reshape(-1, block_bytes))
    count = len(rows)
    if offsets is not None:
        offsets = offsets.reshape(count, -1)
    return Decoded(codes.reshape(count, -1), scales.reshape(count, -1), offsets)


def _half(pairs: Tensor) -> Tensor:
    """Read uint8 [blocks, 2] as float16, and return float32 [blocks, 1]."""
    return pairs.flatten().clone().view(torch.float16).float()[:, None]


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes [blocks, n] into fields of `bits` bits.

    The bytes come in runs of `run`. A run gives the lowest field of each of its bytes, then the next field of each.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def _from_minimum(codes: Tensor, scales: Tensor, minimums: Tensor, bits: int) -> Decoded:
    """Describe `code * scale + minimum` about the middle code, where rounding to 16 bits moves the weights least."""
    return Decoded(codes, scales, minimums + scales * (1 << bits - 1))


def _q8_0(blocks: Tensor) -> Decoded:
    return Decoded(blocks[:, 2:] ^ 0x80, _half(blocks[:, :2]))


def _nibbles_and_scale(blocks: Tensor) -> Decoded:
    """Decode Q4_0 or IQ4_NL, which differ only in their levels."""
    return Decoded(_fields(blocks[:, 2:], 4, 16), _half(blocks[:, :2]))


def _q4_1(blocks: Tensor) -> Decoded:
    scale, minimum, low = blocks.split([2, 2, 16], 1)
    return _from_minimum(_fields(low, 4, 16), _half(scale), _half(minimum), 4)


def _q5_0(blocks: Tensor) -> Decoded:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return Decoded(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, _half(scale))


def _q5_1(blocks: Tensor) -> Decoded:
    scale, minimum, high, low = blocks.split([2, 2, 4, 16], 1)
    return _from_minimum(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, _half(scale), _half(minimum), 5)


def _k_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eight scales and minimums of Q4_K or Q5_K blocks. Each is a 6-bit multiple of a float16."""
    scale_unit, minimum_unit, scales, minimums, shared = blocks[:, :16].split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([scales & 63, shared & 15 | scales >> 6 << 4], 1)
    minimums = torch.cat([minimums & 63, shared >> 4 | minimums >> 6 << 4], 1)
    return _half(scale_unit) * scales, -_half(minimum_unit) * minimums


def _q4_k(blocks: Tensor) -> Decoded:
    return _from_minimum(_fields(blocks[:, 16:], 4, 32), *_k_scales(blocks), 4)


def _q5_k(blocks: Tensor) -> Decoded:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return _from_minimum(codes, *_k_scales(blocks), 5)


def _q6_k(blocks: Tensor) -> Decoded:
    low, high, scales, unit = blocks.split([128, 64, 16, 2], 1)
    return Decoded(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, _half(unit) * scales.view(torch.int8))


def _q3_k(blocks: Tensor) -> Decoded:
    high, low, low_scales, high_scales, unit = blocks.split([32, 64, 8, 4, 2], 1)
    scales = _fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    return Decoded(codes + 4, _half(unit) * (scales.float() - 32))  # The levels -4 to 3 are the codes 4 to 11.


def _q2_k(blocks: Tensor) -> Decoded:
    scales, low, scale_unit, minimum_unit = blocks.split([16, 64, 2, 2], 1)
    steps, minimums = _half(scale_unit) * (scales & 15), -_half(minimum_unit) * (scales >> 4)
    return Decoded(_fields(low, 2, 32) + 6, steps, minimums + 2 * steps)  # The levels -2 to 1 are the codes 6 to 9.


def _iq4_xs(blocks: Tensor) -> Decoded:
    unit, high_scales, low_scales, low = blocks.split([2, 2, 4, 128], 1)
    scales = _fields(low_scales, 4, 1) | _fields(high_scales, 2, 1) << 4
    return Decoded(_fields(low, 4, 16), _half(unit) * (scales.float() - 32))


def _odd_multiples(blocks: Tensor, steps: Tensor) -> Tensor:
    """Return the scales of a codebook type. Each is an odd multiple of the float16 at the start of its block."""
    return _half(blocks[:, :2]) * (2 * steps + 1)


def _iq1_m_scales(blocks: Tensor) -> Tensor:
    """Return the scales of IQ1_M, whose float16 is spread over the top nibbles of the four words of steps."""
    nibbles = blocks[:, 49::2] >> 4
    words = blocks[:, 48::2].int() | blocks[:, 49::2].int() << 8
    steps = words[..., None] >> torch.arange(0, 12, 3, device=blocks.device) & 7
    return _odd_multiples(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, steps.flatten(1))


_CODEBOOK_SCALES: dict[str, Callable[[Tensor], Tensor]] = {
    "IQ3_S": lambda blocks: _odd_multiples(blocks, _fields(blocks[:, 106:], 4, 1)),
    "IQ3_XXS": lambda blocks: _odd_multiples(blocks, blocks[:, 69::4] >> 4),
    "IQ2_S": lambda blocks: _odd_multiples(blocks, _fields(blocks[:, 74:], 4, 1)),
    "IQ2_XS": lambda blocks: _odd_multiples(blocks, _fields(blocks[:, 66:], 4, 1)),
    "IQ2_XXS": lambda blocks: _odd_multiples(blocks, blocks[:, 9::8] >> 4),
    "IQ1_S": lambda blocks: _odd_multiples(blocks, blocks[:, 35::2] >> 4 & 7),
    "IQ1_M": _iq1_m_scales,
    "MXFP4": lambda blocks: torch.exp2(blocks[:, :1].float() - 128),
}


def _by_codebook(type_name: str, blocks: Tensor) -> Decoded:
    """Let the gguf package compute the weights, and find each weight's level by dividing by its scale."""
    values = torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[type_name]))
    scales = _CODEBOOK_SCALES[type_name](blocks)
    levels = values.to(blocks.device).view(*scales.shape, -1) / torch.where(scales == 0, 1, scales)[..., None]
    return Decoded(nearest_codes(GRIDS[BLOCK_TYPES[type_name].format], levels), scales)


_DECODERS: dict[str, Callable[[Tensor], Decoded]] = {
    "Q8_0": _q8_0,
    "Q6_K": _q6_k,
    "Q5_K": _q5_k,
    "Q5_1": _q5_1,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q4_1": _q4_1,
    "Q4_0": _nibbles_and_scale,
    "IQ4_NL": _nibbles_and_scale,
    "IQ4_XS": _iq4_xs,
    "Q3_K": _q3_k,
    "Q2_K": _q2_k,
    **{name: partial(_by_codebook, name) for name in _CODEBOOK_SCALES},
}
