"""A vLLM plug-in that gives `--load-format dummy` the distribution of Tandem's random weights.

vLLM's own dummy weights lie within 0.001 of zero. In FP8 nearly all of them are then zero, which a card multiplies
faster, and a router's choices are unlike a real model's.
"""

import math
from pathlib import Path

import torch

LOADED = "Loaded weights with Tandem's distribution"
"""The line in vLLM's log that shows that the plug-in ran. vLLM only logs a plug-in's failure, and carries on."""
_FP8_SPREAD = 109.0
"""Tandem scales a block's largest value to 448, and the largest of 128 x 128 values is about 4.1 deviations."""


def write_entry_point(folder: Path) -> None:
    """Make every vLLM process load this plug-in, if `folder` and the project are on its Python path."""
    info = folder / "tandem_weights-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: tandem-weights\nVersion: 1\n", encoding="utf-8")
    entry = f"[vllm.general_plugins]\ntandem_weights = {__name__}:register\n"
    (info / "entry_points.txt").write_text(entry, encoding="utf-8")


def register() -> None:
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    @register_model_loader("dummy")
    class Loader(DummyModelLoader):
        """Loads the model, and the MTP head, with random weights."""

        def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
            randomize(model)
            print(LOADED, flush=True)


@torch.no_grad()
def randomize(model: torch.nn.Module) -> None:
    """Fill a model whose matrices are [..., outputs, inputs], in 16 bits or in FP8 with a scale for each block."""
    parameters = dict(model.named_parameters())
    for name, values in parameters.items():
        if name.endswith("_scale_inv"):
            inputs = parameters[name.removesuffix("_scale_inv")].shape[-1]
            values.fill_(1 / (_FP8_SPREAD * math.sqrt(inputs)))
        elif values.dtype == torch.float8_e4m3fn:
            wide = torch.empty_like(values, dtype=torch.bfloat16).normal_(0, _FP8_SPREAD)
            values.copy_(wide.clamp_(-448, 448))
        elif values.ndim > 1:
            values.normal_(0, 1 / math.sqrt(values.shape[-1]))
        elif name.endswith("linear_attn.norm.weight"):  # Every other norm adds 1 to its weight.
            values.normal_(1, 0.1)
        elif name.endswith("A_log"):
            values.normal_(-2, 0.1)
        elif not name.endswith("_scale"):  # Those are the KV cache's scales, which keep their defaults.
            values.normal_(0, 0.1)
