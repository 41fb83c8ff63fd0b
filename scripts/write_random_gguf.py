"""Writes a full-size GGUF file of random weights, in the mix of types of unsloth's UD-Q4_K_XL.

    python scripts/write_random_gguf.py SOURCE FILE.gguf

SOURCE holds the config.json of a dense Qwen3.5-style model, and a tokenizer.json, which is padded to the config's
vocabulary. Nothing is quantised: the blocks are random bytes, with scales under which each GEMM keeps the variance of
its inputs. So the file is written about as fast as the disk takes it.
"""

import argparse
import math
import shutil
import sys
from collections import Counter
from pathlib import Path

import gguf
import numpy as np

from tandem.checkpoint.catalog import model_params, parameters
from tandem.checkpoint.gguf.names import gguf_name
from tandem.checkpoint.open import open_config
from tandem.settings import EngineSettings

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.models.gguf_files import Converter

SHARES = {"Q5_K": 45, "IQ4_XS": 18, "Q4_K": 17, "Q6_K": 16, "IQ4_NL": 2, "Q8_0": 1, "Q3_K": 0.8, "IQ3_S": 0.2}
"""Percent of the file's bytes. The first four are the published file's, and the rest are guesses."""
FIXED_TYPES = {"token_embd": "Q4_K", "output": "Q6_K", "ssm_alpha": "Q8_0", "ssm_beta": "Q8_0"}
MEAN_CODES = {"Q4_K": 7.5, "Q5_K": 15.5}
"""These types have a second scale, for the minimum that is subtracted from each group."""
POOL_BLOCKS = 16_381
"""A matrix repeats this many random blocks. It is prime, so neighbouring rows differ."""

Shape = tuple[int, ...]


def tensor_shapes(source: Path) -> dict[str, Shape]:
    config = open_config(EngineSettings(str(source), load_format="dummy", language_model_only=True)).config
    if config.moe or config.family != "qwen3_5":
        raise SystemExit(f"{source} must describe a dense Qwen3.5-style model.")
    return {
        gguf_name(part.name, len(config.layers), is_hybrid=True): tuple(size for size in part.shape if size > 1)
        for _, part in parameters(model_params(config))
    }


def byte_shape(shape: Shape, kind: str) -> Shape:
    return gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[kind])


def choose_types(shapes: dict[str, Shape]) -> dict[str, str]:
    """Give each matrix the type that is furthest below its share, and every other tensor F32.

    The matrices of a layer then mostly differ in type, which is the slower case: they cannot share a launch.
    """
    types, written = dict.fromkeys(shapes, "F32"), Counter[str]()
    matrices = [name for name, shape in shapes.items() if len(shape) == 2 and shape[1] % 256 == 0]
    for name in sorted(matrices, key=lambda name: name.split(".")[-2] not in FIXED_TYPES):
        lowest = min(SHARES, key=lambda kind: written[kind] / SHARES[kind])
        types[name] = FIXED_TYPES.get(name.split(".")[-2], lowest)
        written[types[name]] += math.prod(byte_shape(shapes[name], types[name]))
    return types


def random_matrix(shape: Shape, kind: str, dice: np.random.Generator) -> np.ndarray:
    quant = gguf.GGMLQuantizationType[kind]
    pool = dice.integers(0, 256, (POOL_BLOCKS, gguf.GGML_QUANT_SIZES[quant][1]), dtype=np.uint8)
    scales = pool.view(np.float16)

    def set_scale(scale: float) -> None:
        scales[:, -1 if kind in ("Q3_K", "Q6_K") else 0] = scale
        if kind in MEAN_CODES:
            scales[:, 1] = scale * MEAN_CODES[kind]

    set_scale(1.0)
    set_scale(1 / (gguf.dequantize(pool[:256], quant).std() * math.sqrt(shape[1])))
    return np.resize(pool, byte_shape(shape, kind))


def random_floats(name: str, shape: Shape, dice: np.random.Generator) -> np.ndarray:
    values = dice.standard_normal(shape, np.float32)
    if len(shape) > 1:
        return values / np.float32(math.sqrt(shape[1]))
    if name.endswith("ssm_a"):
        return -np.exp(0.1 * values - 2)
    return 0.1 * values + 1 if "norm" in name else 0.1 * values


def write(source: Path, target: Path) -> Counter[str]:
    """Write the file, and return its bytes of each type."""
    shapes = tensor_shapes(source)
    types, sizes = choose_types(shapes), Counter[str]()
    fields = Converter(source).fields()
    writer = gguf.GGUFWriter(target, fields.pop("general.architecture"))
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, kind in types.items():
        stored = byte_shape(shapes[name], kind)
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), gguf.GGMLQuantizationType[kind])
        sizes[kind] += math.prod(stored)
    if sizes.total() > (free := shutil.disk_usage(target.parent).free):
        raise SystemExit(f"The file takes {sizes.total() / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free.")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    dice = np.random.default_rng(0)
    for name, kind in types.items():
        shape = shapes[name]
        writer.write_tensor_data(
            random_floats(name, shape, dice) if kind == "F32" else random_matrix(shape, kind, dice)
        )
    writer.close()
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    source, target = arguments.source, arguments.target
    if not all((source / name).is_file() for name in ("config.json", "tokenizer.json")):
        raise SystemExit(f"{source} must hold config.json and tokenizer.json.")
    if target.exists():
        raise SystemExit(f"{target} exists. Name a new file, so that no real weights are overwritten.")
    target.parent.mkdir(parents=True, exist_ok=True)
    sizes = write(source, target)
    mix = ", ".join(f"{kind} {size / sizes.total():.1%}" for kind, size in sizes.most_common())
    print(f"Wrote {sizes.total() / 1e9:.2f} GB to {target}: {mix}")


if __name__ == "__main__":
    main()
