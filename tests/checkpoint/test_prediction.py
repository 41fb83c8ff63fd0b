"""Without its weights, a checkpoint's small files give the formats that its tensors will have."""

import json
import shutil

import pytest
from safetensors import safe_open

from tandem.checkpoint.open import open_checkpoint, open_config
from tandem.placement.memory_plan import PlannedCard, plan_memory
from tandem.settings import EngineSettings
from tests.support.models.configs import HYBRID, describe
from tests.support.models.formats import convert_checkpoint, edit_json
from tests.support.shared import MODELS, SHARED, needs_shared

DOWN, QKV, MTP = (
    f"{name}.weight"
    for name in ("layers.0.mlp.down_proj", "layers.1.linear_attn.in_proj_qkv", "mtp.layers.0.mlp.up_proj")
)
HEAD = "lm_head.weight"
FOUR_BITS = {"bits": 4, "group_size": 128}


def group(bits, *targets):
    return {"targets": list(targets), "weights": {"num_bits": bits, "group_size": 128}}


def compressed(*groups, **fields):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups))} | fields


def without_weights(folder, tmp_path, *more):
    return shutil.copytree(folder, tmp_path / "small", ignore=shutil.ignore_patterns("*.safetensors", "*.bin", *more))


def sizes(checkpoint):
    return {
        name: (quant.format, quant.group)
        for name, quant in checkpoint.catalog.formats.items()
        if "_proj_a" not in name and "_proj_b" not in name and "conv1d" not in name
    }


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (compressed(group(4, "Linear"), group(8, "re:.*in_proj_qkv$"), ignore=["re:mtp.*"]), "int4 int8 dense int4"),
        (compressed(group(8, r"re:.*mlp\.down_proj$")), "int8 dense dense dense"),
        (
            {"quant_method": "gptq", "dynamic": {r"+:.*\.1\..*": {"bits": 8}}, "lm_head": True} | FOUR_BITS,
            "int4 int8 int4 int4",
        ),
        (
            {"quant_method": "awq", "modules_to_not_convert": ["linear_attn", "mtp", "mlp.down"]} | FOUR_BITS,
            "int4 dense dense dense",
        ),
        ({"quant_method": "awq", "modules_to_not_convert": ["model.layers.0."]} | FOUR_BITS, "dense int4 int4 dense"),
        (
            {"quant_method": "auto-round", "block_name_to_quantize": "model.language_model.layers"}
            | {"extra_config": {"model.language_model.layers.0.mlp.down_proj": {"bits": 8}, "lm_head": {"bits": 4}}},
            "int8 int4 dense int4",
        ),
    ],
)
def test_each_quantisers_way_to_treat_modules_differently(tmp_path, scheme, expected):
    formats = describe(tmp_path, HYBRID | {"quantization_config": scheme})[0].catalog.formats
    assert [formats[name].format for name in (DOWN, QKV, MTP, HEAD)] == expected.split()


def test_the_index_says_which_modules_are_packed_and_which_parts_exist(plain, tmp_path):
    folder, _ = convert_checkpoint(
        plain, tmp_path / "model", "gptq", quantized=r"(model.*mlp\.\w+_proj|lm_head)\.weight"
    )
    with safe_open(folder / "model.safetensors", "pt") as file:
        weight_map = dict.fromkeys(file.keys(), "model.safetensors")
    small = without_weights(folder, tmp_path)
    (small / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    overrides = {"hf_overrides": {"mtp_num_hidden_layers": 0}}
    predicted, real = (
        open_config(EngineSettings(str(small), **overrides)),
        open_checkpoint(EngineSettings(str(folder), **overrides)),
    )
    assert (predicted.config, predicted.catalog.formats) == (real.config, real.catalog.formats)


@pytest.mark.parametrize("eos_token", ["<|im_end|>", {"content": "<|im_end|>", "special": True}])
def test_the_tokenizers_end_token_ends_a_turn_without_a_generation_config(scratch, eos_token):
    folder = scratch()
    expected = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    (folder / "generation_config.json").unlink()
    edit_json(folder / "tokenizer_config.json", eos_token=eos_token)
    assert sorted(open_config(EngineSettings(str(folder))).config.eos_token_ids) == sorted(expected)
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"7": {"content": "<|im_end|>"}})
    assert open_config(EngineSettings(str(folder))).config.eos_token_ids == (expected[1], 7)


@needs_shared
@pytest.mark.parametrize("name", ["fp8", "gptq-int4", "ct-int4", "awq-int4", "int8-ov", "int4-ov"])
def test_real_quantisers_configs_alone_predict_their_tensors(name, tmp_path):
    folder = MODELS / f"mini-{name}"
    small = without_weights(folder, tmp_path, "*.index.json", "*.xml")
    assert sizes(open_config(EngineSettings(str(small)))) == sizes(open_checkpoint(EngineSettings(str(folder))))


@needs_shared
def test_published_builds_of_the_27b_get_their_true_sizes():
    def planned(name):
        settings = EngineSettings(str(SHARED / "qwen3.8-27b" / "quantised" / name))
        checkpoint = open_config(settings)
        return checkpoint.weight_format, plan_memory(checkpoint, settings, [PlannedCard("xpu:0", 2**35)], 1, 1).ranks[0]

    (_, four), (_, mixed), (label, openvino) = map(planned, ("awq-ct-all-4", "awq-ct-mixed-4-8", "int4-ov"))
    assert mixed.weight_bytes - four.weight_bytes == 48 * (10240 + 6144) * (5120 // 2 + 40 * 2)
    assert label == "int4+int8"
    assert four.step_bytes - openvino.step_bytes == 248320 * (5120 - 5)  # Only the head differs: 8 bits, not 16.
