"""Defines the weight formats: what each stores, how large it is, and what a slice of it becomes on the device."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tandem.contracts.shard import Range
from tandem.contracts.tensor_spec import TensorSpec

BLOCK = 128
"""The side of an FP8 block, and the usual INT4 group."""
SMALLEST_GROUP = 32
DEQUANT_BYTES = 256 << 20
"""The most of a matrix that is ever dequantised at once."""

GridFormat = Literal["q4", "q4_offset", "q5", "q5_offset", "q6", "iq4", "iq3_s", "iq3_xxs", "iq2", "iq1", "mxfp4"]
Format = Literal["dense", "fp8_block", "fp8_row", "int8", "int4"] | GridFormat
Quantization = Literal["fp8", "int8", "int4"]


class Storage(NamedTuple):
    """How an FP8 or integer format stores its values."""

    dtype: str
    values_per_byte: int = 1
    rows_per_scale: int = 1
    max_code: int = 0
    """The largest stored integer, for formats that have zero points."""


STORAGE: dict[Format, Storage] = {
    "fp8_block": Storage("float8_e4m3fn", rows_per_scale=BLOCK),
    "fp8_row": Storage("float8_e4m3fn"),
    "int8": Storage("uint8", max_code=255),
    "int4": Storage("uint8", values_per_byte=2, max_code=15),
}


class Grid(NamedTuple):
    """One of the family of formats that hold GGUF's types. A weight is `level * scale + offset`.

    A row of K codes is K/2 bytes with their low four bits, followed by their remaining bits. Both parts fill each byte
    from its lowest bit. Scales and offsets are float16 [K/G, N], where G is 16 or 32. K is a multiple of 32.
    `Matrix.interleave` then rearranges most matrices on the device.
    """

    bits: int = 4
    has_offset: bool = False
    table: tuple[int, ...] | None = None
    """Each code's level, in ascending order. Without a table, the level is the code less `middle`."""
    table_unit: float = 1.0
    """A factor on the table's integers. A small factor keeps the scales large enough for float16 to be precise."""

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def levels(self) -> tuple[float, ...]:
        if self.table is None:
            return tuple(range(-self.middle, self.middle))
        return tuple(entry * self.table_unit for entry in self.table)


def _symmetric(*sizes: int, unit: float = 1.0) -> Grid:
    return Grid(table=tuple(sorted({*sizes, *(-size for size in sizes)})), table_unit=unit)


GRIDS: dict[Format, Grid] = {
    "q4": Grid(),
    "q4_offset": Grid(has_offset=True),
    "q5": Grid(bits=5),
    "q5_offset": Grid(bits=5, has_offset=True),
    "q6": Grid(bits=6),
    "iq4": Grid(table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    "iq3_s": _symmetric(1, 3, 5, 7, 9, 11, 13, 15),
    "iq3_xxs": _symmetric(4, 12, 20, 28, 36, 44, 52, 62, unit=1 / 4),
    "iq2": _symmetric(8, 25, 43, unit=1 / 8),
    "iq1": _symmetric(1, 7, 9, unit=1 / 8),
    "mxfp4": _symmetric(0, 1, 2, 3, 4, 6, 8, 12),
}


@dataclass(frozen=True)
class QuantFormat:
    """The encoding of a matrix of N outputs by K inputs, with G inputs to a group. Every tensor is contiguous.

    format     data                                scales                     zeros
    dense      [N, K] in the activations' type
    fp8_block  [N, K] e4m3, both multiples of 128  float32 [N/128, K/128]
    fp8_row    [N, K] e4m3                         float32 [1, N]
    int8       [N, K] uint8                        float32 [K/G, N]           uint8 [K/G, N]
    int4       [N, K/2] uint8, low nibble first    16-bit float [K/G, N]      uint8 [K/G, N]

    The real weight is (stored - zero) * scale. G is a multiple of 32, or K itself. `Grid` describes the other formats.
    """

    format: Format = "dense"
    group: int = 0
    """Neighbouring inputs that share a scale. In a file, a row's last group may be short."""
    scale_type: Literal["float32", "bfloat16", "float16"] = "float32"

    @property
    def quantization(self) -> str | None:
        if self.format in GRIDS:
            return "gguf"
        return None if self.format == "dense" else self.format.partition("_")[0]

    @property
    def storage(self) -> Storage:
        return STORAGE[self.format]

    def tensors(self, outputs: int, inputs: int, dense_dtype: str) -> list[TensorSpec]:
        """Return the specs of a matrix's tensors: the data, then the scales and the zeros or offsets where the format
        has them.
        """
        if self.format == "dense":
            return [TensorSpec((outputs, inputs), dense_dtype)]
        if grid := GRIDS.get(self.format):
            codes = TensorSpec((outputs, inputs * grid.bits // 8), "uint8")
            by_group = TensorSpec((inputs // self.group, outputs), self.scale_type)
            return [codes, by_group, by_group] if grid.has_offset else [codes, by_group]
        storage, groups = self.storage, inputs // self.group
        data = TensorSpec((outputs, inputs // storage.values_per_byte), storage.dtype)
        shape = (outputs // storage.rows_per_scale, groups) if storage.rows_per_scale > 1 else (groups, outputs)
        return [data, TensorSpec(shape, self.scale_type), *([TensorSpec(shape, "uint8")] if storage.max_code else [])]

    def nbytes(self, outputs: int, inputs: int, dense_dtype: str) -> int:
        return sum(spec.nbytes for spec in self.tensors(outputs, inputs, dense_dtype))

    def cut(self, rows: Range, columns: Range) -> "QuantFormat":
        """Return the encoding that holds this rectangle's values exactly.

        A broken group becomes smaller groups with repeated scales. Where no packed layout can express the cut
        (inside an FP8 block, or in groups under 32), the rectangle is dense.
        """
        if self.format == "dense":
            return self
        if self.format in GRIDS:
            return DENSE if any(edge % SMALLEST_GROUP for edge in columns) else self
        if self.storage.rows_per_scale > 1:
            return DENSE if any(edge % BLOCK for edge in (*rows, *columns)) else self
        if any(edge % self.storage.values_per_byte for edge in columns):
            return DENSE
        if columns.start // self.group == (columns.stop - 1) // self.group:
            return QuantFormat(self.format, columns.size, self.scale_type)
        group = math.gcd(self.group, *columns)
        return DENSE if group % SMALLEST_GROUP else QuantFormat(self.format, group, self.scale_type)


DENSE = QuantFormat()


def quantized_format(quantization: Quantization, outputs: int, inputs: int) -> QuantFormat:
    """Return what `--quantization` makes of a whole matrix."""
    if quantization == "int8":
        return QuantFormat("int8", inputs)
    if quantization == "fp8":
        return QuantFormat("fp8_row", inputs) if outputs % BLOCK or inputs % BLOCK else QuantFormat("fp8_block", BLOCK)
    if inputs % 2:
        return DENSE
    group = math.gcd(inputs, BLOCK)
    return QuantFormat("int4", group if group >= SMALLEST_GROUP else inputs, "float16")


def draft_head_format(rows: int, inputs: int, on_cpu: bool) -> QuantFormat:
    """INT4, except on the CPU, which has no fast GEMM for it."""
    return DENSE if on_cpu or inputs % BLOCK else quantized_format("int4", rows, inputs)
