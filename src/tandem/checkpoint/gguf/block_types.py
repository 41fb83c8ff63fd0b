"""Lists the quantised GGUF types that Tandem reads, and the format that holds each type's values on the device."""

from typing import NamedTuple

from tandem.checkpoint.quant_format import Format, QuantFormat


class BlockType(NamedTuple):
    """How one GGUF type is held. The format has every level of the type, so no weight moves to another level."""

    format: Format
    group: int = 32
    widened: bool = False
    """True if the type has fewer than 4 bits for a weight. No format has fewer, so the weights grow."""

    @property
    def quant(self) -> QuantFormat:
        return QuantFormat(self.format, self.group, "float32" if self.format == "int8" else "float16")


BLOCK_TYPES = {
    "Q8_0": BlockType("int8"),
    "Q6_K": BlockType("q6", group=16),
    "Q5_K": BlockType("q5_offset"),
    "Q5_1": BlockType("q5_offset"),
    "Q5_0": BlockType("q5"),
    "Q4_K": BlockType("q4_offset"),
    "Q4_1": BlockType("q4_offset"),
    "Q4_0": BlockType("int4"),
    "IQ4_XS": BlockType("iq4"),
    "IQ4_NL": BlockType("iq4"),
    "MXFP4": BlockType("mxfp4"),
    "Q3_K": BlockType("q4", group=16, widened=True),
    "Q2_K": BlockType("q4_offset", group=16, widened=True),
    "IQ3_S": BlockType("iq3_s", widened=True),
    "IQ3_XXS": BlockType("iq3_xxs", widened=True),
    "IQ2_S": BlockType("iq2", group=16, widened=True),
    "IQ2_XS": BlockType("iq2", group=16, widened=True),
    "IQ2_XXS": BlockType("iq2", widened=True),
    "IQ1_S": BlockType("iq1", widened=True),
    "IQ1_M": BlockType("iq1", group=16, widened=True),
}
