import copy
import json

import pytest
import torch

from tandem.checkpoint.open import open_config
from tandem.errors import TandemError
from tandem.settings import EngineSettings
from tests.support.models.checkpoints import QWEN3_MOE
from tests.support.models.configs import HYBRID, HYBRID_TEXT, LLAMA, describe

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}


def config_of(folder, document, **flags):
    return describe(folder, document, **flags)[0].config


@pytest.mark.parametrize(
    ("scaling", "positions"),
    [
        (None, 8192),
        ({"type": "linear", "factor": 2.0}, 16384),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}, 32768),
        ({"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 1024, "truncate": False}, 8192),
        ({"type": "yarn", "factor": 2.0, "mscale": 0.7, "mscale_all_dim": 1.0, "beta_fast": 16}, 16384),
        ({"type": "yarn", "factor": 2.0, "attention_factor": 1.5}, 16384),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 1024,
            },
            8192,
        ),
    ],
)
def test_rope_scaling_matches_transformers(tmp_path, scaling, positions):
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    document = LLAMA | {"rope_scaling": scaling}
    config = config_of(tmp_path, document)
    expected = LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(document)))
    torch.testing.assert_close(torch.tensor(config.rope.inverse_frequencies), expected.inv_freq, rtol=1e-6, atol=0)
    assert config.rope.magnitude == pytest.approx(expected.attention_scaling)
    assert (config.max_positions, set(config.rope.axes)) == (positions, {0})


@pytest.mark.parametrize("sections", [[11, 11, 10], [22, 6, 4]])
def test_hybrid_yarn_and_position_axes_match_transformers(tmp_path, sections):
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextConfig, Qwen3_5TextRotaryEmbedding

    document = HYBRID_TEXT | {"rope_parameters": HYBRID_TEXT["rope_parameters"] | YARN | {"mrope_section": sections}}
    rope = config_of(tmp_path, document).rope
    place = torch.tensor([3, 50, 700])
    _, sin = Qwen3_5TextRotaryEmbedding(Qwen3_5TextConfig(**document))(torch.zeros(1), place.view(3, 1, 1))
    angles = place[list(rope.axes)] * torch.tensor(rope.inverse_frequencies)
    torch.testing.assert_close(angles.sin() * rope.magnitude, sin[0, 0, :32], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("document", [HYBRID, HYBRID_TEXT])
@pytest.mark.parametrize(
    "overrides", [{"text_config": {"rope_parameters": YARN}}, {"rope_parameters": YARN}, {"rope_scaling": YARN}]
)
def test_overrides_merge_deeply_wherever_they_are_given(tmp_path, document, overrides):
    plain = config_of(tmp_path, document)
    config = config_of(tmp_path, document, hf_overrides=overrides)
    assert config.max_positions == 4 * 262144
    assert config.rope.inverse_frequencies[:8] == plain.rope.inverse_frequencies[:8]
    assert config.rope.inverse_frequencies[-1] == pytest.approx(plain.rope.inverse_frequencies[-1] / 4)


def test_an_unrelated_override_keeps_the_checkpoints_own_scaling(tmp_path):
    document = LLAMA | {"rope_scaling": {"type": "linear", "factor": 2}}
    assert config_of(tmp_path, document, hf_overrides={"rms_norm_eps": 1e-5}).max_positions == 16384


def test_families_and_end_tokens(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 2]}')
    llama, hybrid = config_of(tmp_path, LLAMA), config_of(tmp_path, HYBRID)
    assert (llama.head_dim, llama.attention_gate, llama.deltanet, llama.eos_token_ids) == (64, False, None, (7, 2))
    assert hybrid.layers == ("deltanet", "deltanet", "deltanet", "attention") * 16
    assert hybrid.has_mtp and hybrid.vision and hybrid.attention_gate
    assert config_of(tmp_path, HYBRID_TEXT).vision is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mixtral", "num_local_experts": 8}, "MoE"),
        ({"model_type": "qwen3_moe", **QWEN3_MOE, "norm_topk_prob": False}, "norm_topk_prob"),
        ({"model_type": "qwen3_moe", **QWEN3_MOE, "mlp_only_layers": [0]}, "layers without experts"),
        ({"model_type": "qwen3_5_moe", **QWEN3_MOE}, "shared_expert_intermediate_size is missing"),
        ({"model_type": "gemma3"}, "gemma3"),
        ({"attention_bias": True}, "bias"),
        ({"use_sliding_window": True, "sliding_window": 128}, "sliding"),
        ({"layer_types": ["linear_attention"] * 30}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "1 entries"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_key_value_heads": 2}, "9 heads"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tmp_path, changes, cause):
    with pytest.raises(TandemError, match=cause):
        config_of(tmp_path, LLAMA | changes)


def test_an_unsupported_tower_can_be_left_out(tmp_path):
    document = HYBRID | {"vision_config": {"deepstack_visual_indexes": [8]}}
    with pytest.raises(TandemError, match=r"deepstack.*--language-model-only"):
        config_of(tmp_path, document)
    assert config_of(tmp_path, document, language_model_only=True).vision is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_by_windows_editors(tmp_path, encoding):
    expected = config_of(tmp_path, LLAMA)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=1), encoding=encoding, newline="\r\n")
    assert open_config(EngineSettings(str(tmp_path))).config == expected
