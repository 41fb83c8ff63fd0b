"""Takes GGUF's quantised blocks apart into codes, scales and offsets, without changing any weight's level.

The blocks are decoded with PyTorch on the rank's device, because a large model has billions of weights. The gguf
package supplies the codebooks of the types IQ1 to IQ3, and the tests compare every type with that package's result.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from tandem.checkpoint.gguf.block_types import BLOCK_TYPES
from tandem.checkpoint.quant_format import GRIDS, Grid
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


def _mxfp4(blocks: Tensor) -> Decoded:
    """Decode nibbles of a sign and a size. The level 0 is the code 7, and the sizes lie on both sides of it."""
    nibbles = _fields(blocks[:, 1:], 4, 16)
    return Decoded(torch.where(nibbles < 8, 7 + nibbles, 15 - nibbles), torch.exp2(blocks[:, :1].float() - 128))


@cache
def _codebook(type_name: str, device: torch.device) -> Tensor:
    """Return uint8 [entries, 4 or 8]: the codes of each run of weights that an index of this type can stand for."""
    kind, grid = getattr(gguf.quants, type_name), _grid(type_name)
    kind.init_grid()
    entries = torch.from_numpy(kind.grid[0, 0])
    levels = entries + float(kind.delta) if type_name.startswith("IQ1") else entries * grid.table_unit
    return nearest_codes(grid, levels).to(device)


@cache
def _parity_bytes(device: torch.device) -> Tensor:
    """Return uint8 [128]: each set of seven signs, with the eighth sign that makes their parity even."""
    return torch.tensor([signs | signs.bit_count() % 2 << 7 for signs in range(128)], dtype=torch.uint8, device=device)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """Return each block's entries of `table`, one after another."""
    return table.index_select(0, indices.flatten().int()).view(len(indices), -1)


def _signed_codes(type_name: str, indices: Tensor, signs: Tensor) -> Tensor:
    """Look up runs of positive weights, and negate those whose bit in `signs` is set. The levels are symmetric."""
    codes, last_code = _look_up(_codebook(type_name, indices.device), indices), len(_grid(type_name).levels) - 1
    return torch.where(_fields(signs, 1, 1).bool(), last_code - codes, codes)


def _grid(type_name: str) -> Grid:
    return GRIDS[BLOCK_TYPES[type_name].format]


def _word_fields(packed: Tensor, word_bytes: int, bits: int) -> Tensor:
    """Read bytes [blocks, n] as little-endian words, and return the four lowest fields of each word as int32."""
    words = packed.flatten().clone().view(torch.int32 if word_bytes == 4 else torch.int16).int()
    shifts = torch.arange(0, 4 * bits, bits, dtype=torch.int32, device=packed.device)
    return (words[:, None] >> shifts & (1 << bits) - 1).view(len(packed), -1)


def _odd_multiples(unit: Tensor, steps: Tensor) -> Tensor:
    """Return the scales of a codebook type. Each is an odd multiple of its block's float16 `unit`."""
    return _half(unit) * (2 * steps + 1)


def _with_sign_words(type_name: str, unit: Tensor, indices: Tensor, words: Tensor) -> Decoded:
    """Decode a type with a 32-bit word for each group: four times seven signs, and then the scale's four bits."""
    signs = _look_up(_parity_bytes(words.device), _word_fields(words, 4, 7))
    return Decoded(_signed_codes(type_name, indices, signs), _odd_multiples(unit, words[:, 3::4] >> 4))


def _iq3_s(blocks: Tensor) -> Decoded:
    unit, low, high, signs, steps = blocks.split([2, 64, 8, 32, 4], 1)
    indices = low.int() | _fields(high, 1, 1).int() << 8
    return Decoded(_signed_codes("IQ3_S", indices, signs), _odd_multiples(unit, _fields(steps, 4, 1)))


def _iq3_xxs(blocks: Tensor) -> Decoded:
    return _with_sign_words("IQ3_XXS", *blocks.split([2, 64, 32], 1))


def _iq2_s(blocks: Tensor) -> Decoded:
    unit, low, signs, high, steps = blocks.split([2, 32, 32, 8, 8], 1)
    indices = low.int() | _fields(high, 2, 1).int() << 8
    return Decoded(_signed_codes("IQ2_S", indices, signs), _odd_multiples(unit, _fields(steps, 4, 1)))


def _iq2_xs(blocks: Tensor) -> Decoded:
    unit, pairs, steps = blocks.split([2, 64, 8], 1)
    low, high = pairs[:, 0::2].int(), pairs[:, 1::2].int()  # Nine bits of index, and then seven signs.
    codes = _signed_codes("IQ2_XS", low | (high & 1) << 8, _look_up(_parity_bytes(blocks.device), high >> 1))
    return Decoded(codes, _odd_multiples(unit, _fields(steps, 4, 1)))


def _iq2_xxs(blocks: Tensor) -> Decoded:
    indices, words = blocks[:, 2:].unflatten(1, (-1, 2, 4)).unbind(2)
    return _with_sign_words("IQ2_XXS", blocks[:, :2], indices.flatten(1), words.flatten(1))


def _iq1_codes(type_name: str, low: Tensor, high: Tensor, is_lowered: Tensor) -> Tensor:
    """Look up runs of -1, 0 and 1, each raised by 1/8. Where `is_lowered` is 1, they are lowered by 1/8 instead."""
    codes = _look_up(_codebook(type_name, low.device), low.int() | high.int() << 8)
    return codes.view(*is_lowered.shape, -1) - is_lowered[..., None]


def _iq1_s(blocks: Tensor) -> Decoded:
    unit, low, words = blocks.split([2, 32, 16], 1)
    tops = words[:, 1::2] >> 4
    return Decoded(_iq1_codes("IQ1_S", low, _word_fields(words, 2, 3), tops >> 3), _odd_multiples(unit, tops & 7))


def _iq1_m(blocks: Tensor) -> Decoded:
    """Decode IQ1_M, whose float16 is spread over the top nibbles of the four words of steps."""
    low, extras, words = blocks.split([32, 16, 8], 1)
    nibbles, tops = _fields(extras, 4, 1), words[:, 1::2] >> 4
    scales = _odd_multiples(tops[:, 0::2] | tops[:, 1::2] << 4, _word_fields(words, 2, 3))
    return Decoded(_iq1_codes("IQ1_M", low, nibbles & 7, nibbles >> 3), scales)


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
    "MXFP4": _mxfp4,
    "IQ3_S": _iq3_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ2_S": _iq2_s,
    "IQ2_XS": _iq2_xs,
    "IQ2_XXS": _iq2_xxs,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
}
