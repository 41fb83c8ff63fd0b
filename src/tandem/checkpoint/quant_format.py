"""How a matrix's numbers are encoded, and what a cut of it becomes on the device."""

import math
from dataclasses import dataclass
from typing import Literal

from tandem.contracts.shard import Range

BLOCK = 128
SMALLEST_GROUP = 32
FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

Quantization = Literal["fp8", "int8", "int4"]


@dataclass(frozen=True)
class QuantFormat:
    """The formats are those of `kernels.matrix.Matrix`."""

    format: Literal["dense", "fp8_block", "fp8_row", "int8", "int4"] = "dense"
    group: int = 0
    """Neighbouring inputs that share a scale. In a file, a row's last group may be short."""
    scale_type: Literal["float32", "bfloat16", "float16"] = "float32"

    @property
    def quantization(self) -> str | None:
        return None if self.format == "dense" else self.format.partition("_")[0]

    def nbytes(self, outputs: int, inputs: int, dense_bytes: int) -> int:
        """The size on the device, with scales and zeros."""
        elements = outputs * inputs
        match self.format:
            case "dense":
                return elements * dense_bytes
            case "fp8_block":
                return elements + 4 * elements // BLOCK**2
            case "fp8_row":
                return elements + 4 * outputs
            case "int8":
                return elements + 5 * elements // self.group
            case "int4":
                return elements // 2 + 3 * elements // self.group

    def cut(self, rows: Range, columns: Range) -> "QuantFormat":
        """The encoding that holds this rectangle's values exactly.

        A broken group becomes smaller groups with repeated scales. Where no packed layout can express the cut
        (inside an FP8 block, or in groups under 32), the rectangle is dense.
        """
        if self.format == "dense":
            return self
        if self.format == "fp8_block":
            return DENSE if any(edge % BLOCK for edge in (*rows, *columns)) else self
        if self.format == "int4" and (columns.start % 2 or columns.stop % 2):
            return DENSE
        if columns.start // self.group == (columns.stop - 1) // self.group:
            return QuantFormat(self.format, columns.size, self.scale_type)
        group = math.gcd(self.group, *columns)
        return DENSE if group % SMALLEST_GROUP else QuantFormat(self.format, group, self.scale_type)


DENSE = QuantFormat()


def quantized_format(quantization: Quantization, outputs: int, inputs: int) -> QuantFormat:
    """What `--quantization` makes of a whole matrix."""
    if quantization == "int8":
        return QuantFormat("int8", inputs)
    if quantization == "fp8":
        return QuantFormat("fp8_row", inputs) if outputs % BLOCK or inputs % BLOCK else QuantFormat("fp8_block", BLOCK)
    if inputs % 2:
        return DENSE
    group = math.gcd(inputs, BLOCK)
    return QuantFormat("int4", group if group >= SMALLEST_GROUP else inputs, "float16")
