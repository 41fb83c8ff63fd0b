"""Predicts what a checkpoint will hold, from the small files that are downloaded before its weights."""

from dataclasses import replace
from pathlib import Path

from tandem.checkpoint.catalog import Catalog, expected_formats, model_params, requantized
from tandem.checkpoint.packing import ACT_ORDER
from tandem.checkpoint.quant_config import QuantConfig
from tandem.checkpoint.quant_format import Quantization
from tandem.checkpoint.safetensors_index import read_index, short_name
from tandem.contracts.model_config import ModelConfig
from tandem.errors import TandemError


def predict_catalog(
    folder: Path, config: ModelConfig, quant_config: QuantConfig, quantization: Quantization | None, may_have_mtp: bool
) -> tuple[ModelConfig, Catalog]:
    """Predict the catalog, and any refusal, as far as the config and the index tell."""
    if quant_config.act_order and quant_config.group:
        raise TandemError(f"{folder / 'config.json'} says that the inputs are reordered: {ACT_ORDER}")
    listed = set(map(short_name, read_index(folder)))
    config = replace(
        config,
        has_mtp=config.has_mtp or (may_have_mtp and any(name.startswith("mtp.") for name in listed)),
        vision=config.vision if not listed or any(name.startswith("visual.") for name in listed) else None,
        tied_head=config.tied_head and quant_config.method != "openvino",
    )
    params = model_params(config)
    return config, Catalog(requantized(expected_formats(params, quant_config, listed), params, quantization, folder))
