"""Rows of a parameter, read from its file or made up at random, and brought to the device."""

import math
import zlib
from dataclasses import replace

import torch
from torch import Tensor

from tandem.checkpoint.files import ELEMENT_BYTES, NIBBLE_TYPES, StoredTensor
from tandem.checkpoint.packing import GgufWeight, StoredWeight
from tandem.checkpoint.params import ParamSlice, Role
from tandem.checkpoint.quant_format import BLOCK, DENSE, GRIDS
from tandem.contracts.shard import Range
from tandem.loader.quantize import GridRows, RowBlock, piece_rows

_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32}
"""The one-byte types are read as uint8."""
_SIGN_BITS = {"I8": (0x80, 0x80), "I4": (0x88, 0x08)}
"""Of a byte of data, and of a zero. Flipping a value's top bit adds half its range."""
_SHORT_ROW_BYTES = 16384
"""Reading a row this short whole costs less than seeking in it."""


def read_rows(weight: StoredWeight, rows: Range, device: torch.device) -> RowBlock:
    """Read some whole rows of a stored matrix to the device. `rows` starts at a multiple of 128."""
    if isinstance(weight, GgufWeight):
        return _read_gguf(weight, rows, device)
    quant = weight.quant
    if weight.scales is None:
        return RowBlock(quant, _read(weight.data, rows).to(device))
    bits = 4 if quant.format == "int4" else 8
    words = Range(rows.start * bits // 32, -(-rows.stop * bits // 32))
    zeros = None
    if weight.packing == "gptq":
        assert weight.zeros is not None
        data = _as_bytes(_read(weight.data, columns=rows).to(device).T)
        scales = _read(weight.scales, columns=rows).T
        # Quantisers subtract the offset from whole words, so a zero of 0 borrows from its neighbour.
        offset = weight.zero_offset * (0x11111111 if bits == 4 else 0x01010101)
        zeros = _unpack(_read(weight.zeros, columns=words).long() + offset, bits)[:, : rows.size].T
    elif weight.packing == "awq":
        assert weight.zeros is not None
        codes = _awq_codes(_read(weight.data, columns=words).to(device))[:, : rows.size]
        data = (codes[0::2] | codes[1::2] << 4).T
        scales = _read(weight.scales, columns=rows).T
        zeros = _awq_codes(_read(weight.zeros, columns=words))[:, : rows.size].T
    elif weight.data.dtype in NIBBLE_TYPES:
        data = _read_nibbles(weight.data, rows).view(rows.size, -1).to(device)
        scales = _read_by_row(weight.scales, rows)
        if weight.zeros:
            zeros = _split(_read_nibbles(weight.zeros, rows))[: scales.numel()].view(scales.shape)
    else:
        data = _as_bytes(_read(weight.data, rows).to(device))
        if quant.format == "fp8_block":
            blocks = _read(weight.scales, Range(rows.start // BLOCK, -(-rows.stop // BLOCK)))
            scales = blocks.repeat_interleave(BLOCK, 0)[: rows.size]
        else:
            scales = _read_by_row(weight.scales, rows)
        if weight.zeros and weight.packing == "words":
            zeros = _unpack(_read(weight.zeros, words).long().T, bits)[:, : rows.size].T
        elif weight.zeros:
            zeros = _read_by_row(weight.zeros, rows)
    if signs := _SIGN_BITS.get(weight.data.dtype):
        data, zeros = data ^ signs[0], None if zeros is None else zeros ^ signs[1]
    if zeros is None and quant.quantization != "fp8":
        zeros = torch.full(scales.shape, 1 << (bits - 1), dtype=torch.uint8)
    return RowBlock(quant, data, scales.to(device), None if zeros is None else zeros.to(device))


def random_rows(part: ParamSlice, role: Role, rows: Range, device: torch.device) -> RowBlock:
    """Values that depend on the parameter's name and their place alone, so every layout gets the same model.

    `rows` lies within one piece. GEMMs keep the variance of their inputs, which keeps float16 far from its limit.
    """
    step = piece_rows(part.width)
    first = rows.start // step * step
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{part.name}:{first}".encode()))
    values = torch.randn(min(step, part.shape[0] - first), part.width, generator=generator, device=device)
    values = values[rows.start - first : rows.stop - first].mul_(part.width**-0.5 if len(part.shape) > 1 else 0.1)
    if role == "norm":
        values += 1
    elif role == "log_rate":
        values -= 2
    return RowBlock(DENSE, values)


def _read_gguf(weight: GgufWeight, rows: Range, device: torch.device) -> RowBlock:
    """Read rows from a GGUF file, and put rows and columns back into the checkpoint's order."""
    from tandem.loader.gguf_blocks import decode  # The gguf package is slow to import.

    if weight.row_order is None:
        data = _read(weight.data, rows)
    else:
        wanted = torch.from_numpy(weight.row_order[slice(*rows)])
        first = int(wanted.min())
        data = _read(weight.data, Range(first, int(wanted.max()) + 1))[wanted - first]
    if weight.more_columns:
        data = torch.cat([data, _read(weight.more_columns, rows)], dim=1)

    def in_order(values: Tensor, group: int = 1) -> Tensor:
        if weight.column_order is None:
            return values
        return values[:, torch.from_numpy(weight.column_order[::group] // group).to(device)]

    quant, data = weight.quant, data.to(device)
    if quant == DENSE:
        return RowBlock(quant, in_order(-data if weight.negated else data))
    codes, scales, offsets = decode(weight.type, data)
    codes, scales = in_order(codes), in_order(scales, quant.group).to(getattr(torch, quant.scale_type))
    if quant.format in GRIDS:
        return GridRows(quant, codes, scales, None if offsets is None else in_order(offsets, quant.group).half())
    if quant.format == "int4":
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return RowBlock(quant, codes, scales, torch.full_like(scales, (quant.storage.max_code + 1) // 2, dtype=torch.uint8))


def _read(tensor: StoredTensor, rows: Range | None = None, columns: Range | None = None) -> Tensor:
    """Read a rectangle of the tensor, seen as its first dimension by the rest. Plain reads leave no file mapped."""
    element = ELEMENT_BYTES[tensor.dtype]
    width = math.prod(tensor.shape[1:])
    rows, columns = rows or Range(0, math.prod(tensor.shape[:1])), columns or Range(0, width)
    if columns.size < width and width * element <= _SHORT_ROW_BYTES:
        return _read(tensor, rows)[:, slice(*columns)].contiguous()
    result = torch.empty(rows.size, columns.size * element, dtype=torch.uint8)
    runs = result.numpy().reshape(1, -1) if columns.size == width else result.numpy()
    try:
        with tensor.path.open("rb") as file:
            for row, run in enumerate(runs, rows.start):
                file.seek(tensor.offset + (row * width + columns.start) * element)
                if file.readinto(run.data) != len(run):
                    raise tensor.error("is cut off. Download the file again.")
    except OSError as error:
        raise tensor.error(f"cannot be read: {error.strerror}.") from error
    return result.view(_TYPES.get(tensor.dtype, torch.uint8))


def _read_by_row(tensor: StoredTensor, rows: Range) -> Tensor:
    """Read scales or zeros as [rows, groups], also where one number serves the whole matrix."""
    return _read(tensor).repeat(rows.size, 1) if math.prod(tensor.shape) == 1 else _read(tensor, rows)


def _read_nibbles(tensor: StoredTensor, rows: Range) -> Tensor:
    """Return the bytes that hold `rows`, which start at an even row."""
    width = math.prod(tensor.shape[1:])
    flat = replace(tensor, dtype="U8", shape=(tensor.nbytes,))
    return _read(flat, Range(rows.start * width // 2, -(-rows.stop * width // 2))).flatten()


def _split(packed: Tensor) -> Tensor:
    """Split uint8 [..., n] into its nibbles [..., 2n], the low one first."""
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def _awq_codes(words: Tensor) -> Tensor:
    """Unpack AWQ's int32 [K, N/8] to uint8 [K, N].

    A word's first four nibbles are the even outputs, and the rest the odd ones.
    """
    return _split(_as_bytes(words)).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)


def _as_bytes(matrix: Tensor) -> Tensor:
    return matrix.flatten().view(torch.uint8).view(len(matrix), -1)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unpack [rows, words] to uint8 [rows, values]."""
    return (words[..., None] >> torch.arange(0, 32, bits) & (1 << bits) - 1).flatten(1).to(torch.uint8)
