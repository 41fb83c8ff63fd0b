"""The weights that are loaded from GGUF files, against the gguf package's unpacking of the same bytes."""

import zlib

import gguf
import numpy as np
import pytest
import torch

from tandem.checkpoint.files import StoredTensor
from tandem.checkpoint.gguf.block_types import BLOCK_TYPES
from tandem.checkpoint.packing import GgufWeight
from tandem.contracts.shard import Range
from tandem.loader.quantize import zero_matrix
from tandem.loader.read import read_rows
from tests.support.models.checkpoints import MOE, QWEN3_MOE, write_checkpoint
from tests.support.models.gguf_files import Converter, split_tower, write_gguf
from tests.support.models.loading import CPU, leaves, load_all, real, tensors_of

ROWS, INPUTS = 24, 1024
HALF_ROUNDING = 2.0**-10
WRITABLE_TYPES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "BF16", "F16")


def random_blocks(kind):
    """Return random rows of blocks whose weights have a usual size, and those weights."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (2**20 // values, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    rows = blocks[(peaks > 0.01) & (peaks < 100)][: ROWS * INPUTS // values].reshape(ROWS, -1)
    return rows, torch.from_numpy(gguf.dequantize(rows, kind))


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_every_type_keeps_its_values_in_any_cut(name, tmp_path):
    rows, expected = random_blocks(gguf.GGMLQuantizationType[name])
    (tmp_path / "blocks").write_bytes(rows.tobytes())
    quant = BLOCK_TYPES[name].quant
    weight = GgufWeight("gguf", quant, StoredTensor("w", tmp_path / "blocks", 0, "U8", rows.shape), type=name)
    block = read_rows(weight, Range(0, ROWS), CPU)
    peaks = expected.abs().unflatten(1, (-1, quant.group)).amax(2).repeat_interleave(quant.group, 1)
    for columns in (Range(0, INPUTS), Range(96, 416), Range(8, 72)):
        matrix = zero_matrix(quant.cut(Range(0, ROWS), columns), ROWS, columns.size, torch.float32, CPU)
        assert (matrix.format == "dense") == (columns.start == 8)
        block.copy_into(matrix, 0, columns)
        error = (matrix.dequantize(torch.float32) - expected[:, slice(*columns)]).abs()
        assert (error <= HALF_ROUNDING * peaks[:, slice(*columns)]).all()
    if not BLOCK_TYPES[name].widened:
        assert quant.nbytes(ROWS, INPUTS, "float16") <= 1.12 * rows.nbytes


@pytest.mark.parametrize(
    ("family", "fields", "tp", "pp"),
    [
        ("qwen3_5", {"vision": True, "linear_num_value_heads": 6}, 2, 2),
        ("qwen3_5", MOE | {"moe_intermediate_size": 64, "layers": 2}, 2, 1),
        ("qwen3", {"tied": True, "layers": 2}, 1, 1),
        ("qwen3_moe", QWEN3_MOE | {"layers": 1}, 2, 1),
        ("llama", {"layers": 2}, 2, 1),
    ],
    ids=["qwen35", "qwen35moe", "qwen3", "qwen3moe", "llama"],
)
def test_each_rank_holds_what_it_would_hold_of_the_unpacked_checkpoint(family, fields, tp, pp, tmp_path):
    converter = Converter(write_checkpoint(tmp_path / "original", family, **fields))
    model, tower = split_tower(converter.converted())

    def mixed(name):
        return WRITABLE_TYPES[zlib.crc32(name.encode()) % len(WRITABLE_TYPES)]

    paths = [write_gguf(tmp_path / "model.gguf", converter.fields(), model, mixed)]
    if tower:
        paths.append(write_gguf(tmp_path / "mmproj-F16.gguf", converter.tower_fields(), tower, mixed))
    flags = {"layer_partition": (2, 2)} if pp == 2 else {}
    _, plan, ranks = load_all(paths[0], tp, pp, **flags)
    _, _, twins = load_all(converter.unpack(paths, tmp_path / "twin"), tp, pp, **flags)
    for rank, twin, planned in zip(ranks, twins, plan.ranks, strict=True):
        found, expected = leaves(rank), leaves(twin)
        assert found.keys() == expected.keys()
        for name, weight in expected.items():
            assert (real(found[name]) - real(weight)).abs().max() <= HALF_ROUNDING * real(weight).abs().max(), name
        assert sum(tensor.nbytes for tensor in tensors_of(rank)) <= planned.weight_bytes


def test_merged_matrices_load_as_separate_ones_do(tmp_path):
    converter = Converter(write_checkpoint(tmp_path / "original", layers=2, mtp=False, **MOE))
    apart = converter.converted()
    merged = dict(apart)
    for name, parts in {
        "0.attn_qkv_gate": ("0.attn_qkv", "0.attn_gate"),
        "0.ssm_beta_alpha": ("0.ssm_beta", "0.ssm_alpha"),
        "0.ffn_gate_up_exps": ("0.ffn_gate_exps", "0.ffn_up_exps"),
        "1.attn_qkv": ("1.attn_q", "1.attn_k", "1.attn_v"),
    }.items():
        merged[f"blk.{name}.weight"] = np.concatenate([merged.pop(f"blk.{part}.weight") for part in parts], -2)
    first, second = (
        leaves(load_all(write_gguf(tmp_path / name, converter.fields(), arrays, lambda _: "Q5_1"))[2][0])
        for name, arrays in (("apart.gguf", apart), ("merged.gguf", merged))
    )
    assert all(torch.equal(real(first[name]), real(second[name])) for name in first)


def test_random_weights_take_the_files_formats(tmp_path):
    converter = Converter(write_checkpoint(tmp_path / "original", "llama", layers=1))
    path = write_gguf(tmp_path / "model.gguf", converter.fields(), converter.converted(), lambda _: "Q5_1")
    head, exact = (load_all(model, load_format="dummy")[2][0].head for model in (path, converter.folder))
    assert head.format == "q5_offset"
    assert (real(head) - real(exact)).norm() < 0.06 * real(exact).norm()


def test_projections_are_interleaved_for_the_fast_gemm_and_keep_their_values(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    converter = Converter(write_checkpoint(tmp_path / "original", layers=1, mtp=False, **sizes))
    path = write_gguf(tmp_path / "model.gguf", converter.fields(), converter.converted(), lambda _: "Q5_1")
    unpacked = converter.unpack([path], tmp_path / "unpacked")
    for found, right in zip(load_all(path, tp=2)[2], load_all(unpacked, tp=2)[2], strict=True):
        mlp, right_mlp = found.layers[0].mlp, right.layers[0].mlp
        for matrix, dense in ((mlp.gate_up, right_mlp.gate_up), (mlp.down, right_mlp.down), (found.head, right.head)):
            assert matrix.is_interleaved
            assert (real(matrix) - real(dense)).abs().max() <= HALF_ROUNDING * real(dense).abs().max()
