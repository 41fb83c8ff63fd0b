"""A checkpoint that would be misread is refused before loading, with the file and the cause."""

import json
import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load, save

from tandem.checkpoint.open import open_checkpoint, open_config
from tandem.errors import TandemError
from tandem.settings import EngineSettings
from tests.support.models.formats import QUANTIZATION_CONFIGS, edit_json
from tests.support.models.loading import load_all

DOWN = "model.language_model.layers.0.mlp.down_proj"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def opened(folder, **flags):
    return open_checkpoint(EngineSettings(str(folder), **flags))


def assert_refused(folder, *phrases, **flags):
    with pytest.raises(TandemError) as refusal:
        opened(folder, **flags)
    assert all(phrase in str(refusal.value) for phrase in phrases), refusal.value
    return str(refusal.value)


def assert_plan_refuses_too(folder, *phrases, **flags):
    with pytest.raises(TandemError) as refusal:
        open_config(EngineSettings(str(folder), **flags))
    assert str(refusal.value) == assert_refused(folder, *phrases, **flags)


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    tensors = load(path.read_bytes()) | changes
    path.write_bytes(save({name: value for name, value in tensors.items() if value is not None}))


def write_index(folder, file="model.safetensors"):
    weight_map = dict.fromkeys(load((folder / "model.safetensors").read_bytes()), file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(("format", "file"), [(None, "model.safetensors"), ("openvino", "openvino_mtp_model.bin")])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1], "cut off"),
        (lambda content: content[:100], "cut off"),
        (lambda content: b"", "cut off"),
        (lambda content: LFS_POINTER.encode(), "Git LFS pointer"),
    ],
)
def test_incomplete_files(scratch, format, file, damage, cause):
    path = scratch(format) / file
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(path.parent, file, cause)
    predicted = open_config(EngineSettings(str(path.parent)))
    assert not predicted.catalog.stored and cause in predicted.incomplete


@pytest.mark.parametrize(
    ("format", "changes", "phrases"),
    [
        (None, {f"{DOWN}.weight": None}, ("down_proj.weight", "missing")),
        (None, {"lm_head.weight": None}, ("lm_head.weight", "missing")),
        (None, {"mtp.norm.weight": None}, ("mtp.norm.weight", "--num-speculative-tokens 0")),
        (None, {f"{DOWN}.weight": torch.ones(256, 128)}, ("[256, 128]", "[128, 256]")),
        (None, {f"{DOWN}.weight": torch.ones(128, 256, dtype=torch.int32)}, ("type I32",)),
        (None, {f"{DOWN}.bias": torch.ones(128)}, ("down_proj.bias", "no place")),
        (None, {f"{DOWN}.weight_scale": torch.ones(128, 1)}, ("weight_scale", "no place")),
        (None, {"model.language_model.layers.2.mlp.up_proj.weight": torch.ones(1)}, ("layers.2", "no place")),
        ("fp8", {f"{DOWN}.weight_scale_inv": None}, ("down_proj", "weight_scale", "missing")),
        ("fp8", {f"{DOWN}.weight_scale_inv": torch.ones(2, 4)}, ("weight_scale_inv", "[1, 2]")),
        ("gptq", {f"{DOWN}.g_idx": torch.arange(256, dtype=torch.int32) % 2}, ("g_idx", "act-order")),
        ("gptq", {f"{DOWN}.qzeros": None}, ("qzeros", "missing")),
        ("gptq", {f"{DOWN}.qweight": torch.ones(256, 16, dtype=torch.int32)}, ("qweight", "[32, 128]")),
        ("ct-int4", {f"{DOWN}.weight_g_idx": torch.arange(256, dtype=torch.int32) % 2}, ("act-order",)),
        ("ct-int4", {f"{DOWN}.weight_shape": torch.tensor([128, 250])}, ("[128, 250]",)),
        ("ct-int4-asymmetric", {f"{DOWN}.weight_zero_point": None}, ("weight_zero_point", "missing")),
    ],
)
def test_missing_misshapen_and_unknown_tensors(scratch, format, changes, phrases):
    folder = scratch(format)
    edit_tensors(folder, changes)
    assert_plan_refuses_too(folder, "model.safetensors", *phrases)


def test_harmless_extras_are_skipped_with_a_reason(scratch):
    folder = scratch("ct-int4")
    attention = "model.language_model.layers.1.self_attn"
    extras = {f"{attention}.{name}": torch.ones(1) for name in ("k_scale", "v_scale", "rotary_emb.inv_freq")}
    extras |= {name: torch.ones(4, 2, dtype=torch.int32) for name in ("mtp.draft_lm_head.weight_packed", "mtp.d2t")}
    edit_tensors(folder, extras | {f"{DOWN}.bias": torch.zeros(128)})
    assert len(opened(folder).catalog.skipped) == 6


def test_the_tensors_decide_about_the_draft_head_the_tower_and_tying(scratch):
    folder = scratch()
    assert opened(folder, hf_overrides={"mtp_num_hidden_layers": 0}).config.has_mtp
    tensors = load((folder / "model.safetensors").read_bytes())
    edit_tensors(folder, {name: None for name in tensors if name.startswith(("mtp.", "model.visual."))})
    edit_json(folder / "config.json", tie_word_embeddings=True)
    config = opened(folder).config
    assert (config.has_mtp, config.vision, config.tied_head) == (False, None, False)
    edit_tensors(folder, {"lm_head.weight": tensors["model.language_model.embed_tokens.weight"]})
    assert opened(folder).config.tied_head


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 3}, "3-bit"),
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:llm_awq"}, "llm_awq"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "[64, 64]"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotated"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"num_bits": 4, "type": "float"}}},
            },
            "NVFP4",
        ),
    ],
)
def test_unsupported_schemes(scratch, changes, cause):
    folder = scratch("gptq")
    edit_json(folder / "config.json", quantization_config=QUANTIZATION_CONFIGS["gptq"] | changes)
    assert_plan_refuses_too(folder, "config.json", cause, "not supported", "download Qwen/Qwen3.8-27B-FP8")


def test_act_order_without_its_order(scratch):
    folder = scratch("gptq")
    edit_json(folder / "config.json", quantization_config=QUANTIZATION_CONFIGS["gptq"] | {"desc_act": True})
    edit_tensors(folder, {f"{DOWN}.g_idx": None})
    assert_refused(folder, "act-order")


def test_quantising_twice(converted):
    assert_plan_refuses_too(converted("gptq")[0], "already quantised to int4", quantization="fp8")


@pytest.mark.parametrize(("file", "cause"), [("pytorch_model.bin", "pickle"), ("x.txt", "dummy")])
def test_folders_without_readable_weights(scratch, file, cause):
    folder = scratch()
    (folder / "model.safetensors").rename(folder / file)
    assert_refused(folder, cause)
    assert opened(folder, load_format="dummy").config.has_mtp


def test_names_that_are_no_model(tmp_path, plain):
    assert_refused(tmp_path / "absent", "There is no folder")
    assert_refused(tmp_path / "model.gguf", "There is no file", "owner/repository:Q4_K_M")
    assert_refused(plain / "model.safetensors", "Name the folder")
    shutil.copytree(plain, tmp_path / "inner")
    assert_refused(tmp_path, "no config.json", str(tmp_path / "inner"))


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "{parent}/x.safetensors", "..\\x.safetensors", "C:x.safetensors", "x.bin"]
)
def test_shard_names_stay_inside_the_folder(scratch, name):
    folder = scratch()
    shutil.copy(folder / "model.safetensors", folder.parent / "x.safetensors")
    write_index(folder, name.format(parent=folder.parent))
    assert_refused(folder, "model.safetensors.index.json", "in that folder")


def test_a_shard_that_the_index_names_must_exist(scratch):
    folder = scratch()
    write_index(folder, "model-00002.safetensors")
    assert_refused(folder, "model-00002.safetensors", "missing")


def test_a_hub_snapshot_of_links_with_an_unlisted_draft_head_loads(scratch, tmp_path):
    folder = scratch()
    head = {name: value for name, value in load((folder / "model.safetensors").read_bytes()).items() if "mtp" in name}
    edit_tensors(folder, dict.fromkeys(head))
    write_index(folder)
    (folder / "model_mtp.safetensors").write_bytes(save(head))
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    try:
        for path in folder.iterdir():
            (snapshot / path.name).symlink_to(path)
    except OSError:
        pytest.skip("this account may not make symbolic links")
    assert load_all(snapshot)[2][0].mtp is not None


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('element_type="u8"', 'element_type="nf4"', "nf4"),
        ("down_proj._openvino_orig_weight/zero_point", "down_proj/awq_mul", "no known weight"),
        ("post_attention_layernorm/aten::mul", "post_attention_layernorm/other", "no known weight"),
        ("<net", '<!DOCTYPE net [<!ENTITY a "b">]><net', "DOCTYPE"),
        ('offset="5"', 'offset="-5"', "damaged"),
        ("</net>", "", "not a sound OpenVINO graph"),
    ],
)
def test_unsound_openvino_graphs(scratch, old, new, cause):
    path = scratch("openvino") / "openvino_language_model.xml"
    path.write_text(path.read_text().replace(old, new, 1))
    assert_plan_refuses_too(path.parent, path.name, cause)


def mutated(content, generator):
    """One of: a flipped byte, a cut, a moved span, an odd attribute value, two values swapped."""
    at, values = generator.randrange(len(content)), list(re.finditer(rb'(?<==")[^"]*', content))
    value, other = generator.choice(values), generator.choice(values)
    odd = (b"", b"-1", b"0", b"9" * 30, b"1e3", b"?", b"1, 1, 1", b"0, 0", b"i8", b"f32", b"i64", b"Const", b"\xff")
    return generator.choice(
        (
            content[:at] + bytes([generator.randrange(256)]) + content[at + 1 :],
            content[:at] + content[at + generator.randrange(400) :],
            content[:at] + content[max(at - 300, 0) :],
            content[: value.start()] + generator.choice(odd) + content[value.end() :],
            content[: value.start()] + other.group() + content[value.end() :],
        )
    )


def fuzz_openvino(folder, rounds, seed):
    """How many damaged graphs were refused. Any other exception is a failure."""
    generator, refused = random.Random(seed), 0
    for _ in range(rounds):
        path = generator.choice(sorted(folder.glob("openvino_*model.xml")))
        sound = path.read_bytes()
        path.write_bytes(mutated(sound, generator))
        try:
            load_all(folder)
        except TandemError:
            refused += 1
        path.write_bytes(sound)
    return refused


def test_damaged_openvino_graphs_never_crash_the_reader(scratch):
    assert 100 < fuzz_openvino(scratch("openvino"), rounds=300, seed=0) < 300


def test_damaged_safetensors_headers_never_crash_the_reader(scratch):
    path = scratch("gptq") / "model.safetensors"
    sound, generator, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(200):
        at = generator.randrange(8 + int.from_bytes(sound[:8], "little"))
        path.write_bytes(sound[:at] + bytes([generator.choice(b'0189-.,"[]{}eIF \xff')]) + sound[at + 1 :])
        try:
            load_all(path.parent)
        except TandemError:
            refused += 1
    assert refused > 150
