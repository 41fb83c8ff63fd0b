"""Says which modules a config calls quantised, and how. Only predictions and random weights depend on this."""

import contextlib
import re
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from tandem.checkpoint.quant_format import QuantFormat, Quantization, quantized_format
from tandem.checkpoint.safetensors_index import short_name


class Scheme(NamedTuple):
    """How one module's weights are quantised."""

    quantization: Quantization
    group: int
    """0: one scale for a whole row."""

    def format(self, outputs: int, inputs: int) -> QuantFormat:
        if self.quantization == "fp8":
            return quantized_format("fp8", outputs, inputs) if self.group else QuantFormat("fp8_row", inputs)
        group = self.group if self.group and inputs % self.group == 0 else inputs
        return replace(quantized_format(self.quantization, outputs, inputs), group=group)


class ModuleRules:
    """Schemes by module; None leaves a module in 16 bits. The first rule that matches decides."""

    def __init__(self) -> None:
        self._schemes: list[Scheme | None] = []
        self._names: dict[str, int] = {}
        self._patterns: dict[re.Pattern[str], int] = {}

    def add(self, target: str, scheme: Scheme | None) -> None:
        """Give the modules that `target` matches a scheme.

        `target` is a regular expression, or whole parts of a name: `mlp.gate` does not match `mlp.gate_proj`.
        """
        if target.startswith("re:") or "*" in target:
            with contextlib.suppress(re.error):
                self._patterns.setdefault(re.compile(target.removeprefix("re:")), len(self._schemes))
        else:
            self._names.setdefault(short_name(target).removesuffix(".weight").strip("."), len(self._schemes))
        self._schemes.append(scheme)

    def find(self, module: str, default: Scheme | None) -> Scheme | None:
        parts = module.split(".")
        spans = [".".join(parts[start:stop]) for start, stop in combinations(range(len(parts) + 1), 2)]
        # The model's `layers.0` is not the MTP head's.
        spans = [span for span in spans if parts[0] != "mtp" or not span.startswith("layers")]
        spellings = (module, f"model.{module}", f"model.language_model.{module}")
        matches = [self._names[span] for span in spans if span in self._names]
        matches += [index for pattern, index in self._patterns.items() if any(map(pattern.match, spellings))]
        return self._schemes[min(matches)] if matches else default
