"""Writes a full-size checkpoint of random, finite values, to exercise loading without the real weights.

    python scripts/write_random_checkpoint.py SOURCE TARGET

SOURCE holds config.json and tensors.tsv, whose lines are: name, type, comma-separated shape, file. Its other JSON
files and its chat template are copied. Types may be BF16, F16, F32 and block-scaled F8_E4M3.
"""

import argparse
import json
import math
import shutil
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
POOL_ELEMENTS = 4_194_301
"""A tensor repeats this many random values. It is prime, so no two rows are alike."""
FP8_SPREAD = 100.0


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * TYPES[self.dtype].itemsize


def read_table(path: Path) -> dict[str, list[Entry]]:
    """Tensors by file."""
    files = defaultdict(list)
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if not line.strip():
            continue
        try:
            name, dtype, shape, file = line.split("\t")
            if dtype not in TYPES or Path(file).name != file:
                raise ValueError
            files[file].append(Entry(name, dtype, tuple(int(size) for size in shape.split(",") if size)))
        except ValueError:
            raise SystemExit(
                f"{path}, line {number}: expected a name, one of {list(TYPES)}, a shape, a file."
            ) from None
    return files


def random_pool(entry: Entry) -> torch.Tensor:
    """Bytes of values under which each GEMM keeps the variance of its inputs."""
    generator = torch.Generator().manual_seed(zlib.crc32(entry.name.encode()))
    values = torch.randn(min(math.prod(entry.shape), POOL_ELEMENTS), generator=generator)
    if entry.dtype == "F8_E4M3":
        values = (values * FP8_SPREAD).clamp(-448, 448)
    elif entry.name.endswith("weight_scale_inv"):
        values = (0.1 * values).exp() / (FP8_SPREAD * math.sqrt(128 * entry.shape[1]))
    elif len(entry.shape) > 1:
        values /= math.sqrt(math.prod(entry.shape[1:]))
    else:
        is_plain_norm = entry.name.endswith(".weight") and ("visual" in entry.name or "linear_attn" in entry.name)
        values = 0.1 * values + is_plain_norm - 2 * entry.name.endswith("A_log")
    return values.to(TYPES[entry.dtype]).view(torch.uint8)


def write_file(path: Path, entries: list[Entry]) -> None:
    header, end = {}, 0
    for entry in entries:
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.nbytes]}
        end += entry.nbytes
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in entries:
            pool = random_pool(entry).numpy()
            for start in range(0, entry.nbytes, len(pool)):
                file.write(pool[: entry.nbytes - start].data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    source, target = arguments.source, arguments.target
    if not all((source / name).is_file() for name in ("config.json", "tensors.tsv")):
        raise SystemExit(f"{source} must hold config.json and tensors.tsv.")
    files = read_table(source / "tensors.tsv")
    total = sum(entry.nbytes for entries in files.values() for entry in entries)
    target.mkdir(parents=True, exist_ok=True)
    if any(target.iterdir()):
        raise SystemExit(f"{target} is not empty. Name a new folder, so that no real weights are overwritten.")
    if total > (free := shutil.disk_usage(target).free):
        raise SystemExit(f"The checkpoint takes {total / 1e9:.1f} GB, and {target} has {free / 1e9:.1f} GB free.")
    for path in (*source.glob("*.json"), *source.glob("*.jinja")):
        shutil.copyfile(path, target / path.name)
    torch.set_num_threads(1)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_file, [target / file for file in files], files.values()))
    weight_map = {entry.name: file for file, entries in files.items() for entry in entries}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
    print(f"Wrote {len(weight_map)} tensors, {total / 1e9:.2f} GB, to {target}")


if __name__ == "__main__":
    main()
