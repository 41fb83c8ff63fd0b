import json
import shutil

import pytest
import torch
from safetensors.torch import load, load_file, save

from tandem.checkpoint.open import open_checkpoint, open_config
from tandem.contracts.drafter import drafter_spec
from tandem.errors import TandemError
from tandem.placement.memory_plan import PlannedCard, plan_memory
from tandem.settings import EngineSettings
from tests.support.models.configs import HYBRID_FP8, describe
from tests.support.models.dflash import PROJECTIONS, dflash_document, write_dflash
from tests.support.models.formats import convert_checkpoint, edit_json
from tests.support.models.loading import leaves, load_all, real, tensors_of
from tests.support.shared import MODELS, SHARED, needs_shared

CARDS = [PlannedCard(f"xpu:{index}", 32 * 2**30) for index in range(2)]


@pytest.fixture(scope="module")
def drafter(plain, tmp_path_factory):
    return write_dflash(tmp_path_factory.mktemp("drafter"), plain, conv_kernel_size=3)


def write_config(folder, document):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(document), encoding="utf-8")
    return str(folder)


def assert_planned_bytes(plan, ranks):
    for planned, weights in zip(plan.ranks, ranks, strict=True):
        assert sum(tensor.nbytes for tensor in tensors_of(weights)) == planned.weight_bytes


def test_the_last_stage_holds_the_drafter_and_no_mtp(plain, drafter):
    stored = {name: value.float() for name, value in load_file(drafter / "model.safetensors").items()}
    checkpoint, plan, ranks = load_all(plain, 1, 2, draft_model=str(drafter))
    assert not checkpoint.config.has_mtp and "mtp.fc.weight" in checkpoint.catalog.skipped
    assert [weights.dflash is not None for weights in ranks] == [False, True]
    assert_planned_bytes(plan, ranks)
    expected = {name: stored[f"{name}.weight"] for name in ("fc", "hidden_norm", "norm")}
    expected["hidden_projection"] = stored["candidate_selector.hidden_projection.weight"]
    expected |= {
        f"{end}_codebook": stored[f"candidate_selector.{end}_codebook"] for end in ("predecessor", "successor")
    }
    in_a_layer = {
        "input_norm": ["input_layernorm"],
        "post_attention_norm": ["post_attention_layernorm"],
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "out": ["self_attn.o_proj"],
        "q_norm": ["self_attn.q_norm"],
        "k_norm": ["self_attn.k_norm"],
        "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
        "down": ["mlp.down_proj"],
    }
    for layer in ("layers.0", "layers.1"):
        for key, names in in_a_layer.items():
            expected[f"{layer}.{key}"] = torch.cat([stored[f"{layer}.{name}.weight"] for name in names])
    expected |= {name.removesuffix(".weight"): value for name, value in stored.items() if "_conv." in name}
    found = leaves(ranks[1].dflash)
    assert ranks[1].mtp is None and ranks[1].embedding is not None and found.keys() == expected.keys()
    assert all(torch.equal(real(found[name]), value) for name, value in expected.items())


def test_beside_a_float16_target_it_is_bfloat16(plain, drafter):
    checkpoint, plan, [weights] = load_all(plain, dtype=torch.float16, draft_model=str(drafter))
    assert_planned_bytes(plan, [weights])
    assert weights.head.data.dtype == torch.float16
    assert {tensor.dtype for tensor in tensors_of(weights.dflash) if tensor.dim() == 2} == {torch.bfloat16}
    assert weights.dflash.layers[0].mlp_conv.base_kernel.dtype == torch.float32
    spec = drafter_spec(checkpoint.config, "float16")
    assert (spec.taps, spec.paged_layers) == ((0, 1), ())
    assert spec.slot_state == {f"dflash.layers.{index}.kv": ((1, 2, 2, 64, 64), "bfloat16") for index in range(2)}


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize(("quantization", "bound"), [("int8", 0.01), ("fp8", 0.04), ("int4", 0.12)])
def test_only_its_projections_are_quantised_on_load(plain, drafter, quantization, bound, load_format):
    flags = {"draft_model": str(drafter), "load_format": load_format}
    _, plan, [weights] = load_all(plain, draft_quantization=quantization, **flags)
    assert_planned_bytes(plan, [weights])
    assert weights.layers[0].mlp.down.format == "dense"
    original = leaves(load_all(plain, **flags)[2][0].dflash)
    for name, leaf in leaves(weights.dflash).items():
        is_projection = name.rpartition(".")[2] in ("fc", "qkv", "out", "gate_up", "down")
        assert getattr(leaf, "format", "").startswith(quantization) == is_projection
        assert (real(leaf) - real(original[name])).norm() <= bound * is_projection * real(leaf).norm()


def test_a_packed_drafter_stays_as_it_is(plain, drafter, tmp_path):
    folder, twin = convert_checkpoint(drafter, tmp_path / "packed", "ct-int4", quantized=PROJECTIONS)
    path = folder / "model.safetensors"
    path.write_bytes(
        save({name.replace("codebook", "codebook.weight"): t for name, t in load(path.read_bytes()).items()})
    )
    _, plan, [weights] = load_all(plain, draft_model=str(folder), draft_quantization="int8")
    assert_planned_bytes(plan, [weights])
    assert weights.dflash.fc.format == weights.dflash.layers[1].qkv.format == "int4"
    expected = leaves(load_all(plain, draft_model=str(twin))[2][0].dflash)
    assert all(torch.equal(real(leaf), real(expected[name])) for name, leaf in leaves(weights.dflash).items())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 256}, "another model.*hidden size of 256.*128"),
        ({"vocab_size": 1000}, "another model.*vocabulary of 1,000.*389"),
        ({"num_target_layers": 36}, "another model.*layer count of 36"),
        ({"dflash_config": None}, "only DFlash2"),
        ({"dflash_config": {"mask_token_id": 3, "target_layer_ids": [1]}}, "DFlash 1"),
        ({"target_layer_ids": [0, 2]}, r"target_layer_ids \[0, 2\]"),
        ({"mask_token_id": 389}, "mask_token_id"),
        ({"block_size": 17}, "block_size"),
        ({"conv_group_size": 48}, "conv_group_size"),
        ({"is_causal": None}, "causal"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "sliding window"),
        ({"input_embedding_scale": 2.0}, "input_embedding_scale"),
        ({"output_multiplier": 0.5}, "output_multiplier"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"sample_from_anchor": True}, "sample_from_anchor"),
    ],
)
def test_a_drafter_that_would_be_misread_is_refused_from_its_config(plain, tmp_path, changes, cause):
    document = dflash_document(json.loads((plain / "config.json").read_text()), **changes)
    with pytest.raises(TandemError, match=cause):
        open_config(EngineSettings(str(plain), draft_model=write_config(tmp_path / "drafter", document)))


def test_its_tensors_are_checked_and_it_is_no_model_of_its_own(plain, drafter, tmp_path):
    folder = shutil.copytree(drafter, tmp_path / "drafter")
    edit_json(folder / "config.json", num_key_value_heads=4)
    with pytest.raises(TandemError, match=r"k_proj.*\[128, 128\].*\[256, 128\]"):
        open_checkpoint(EngineSettings(str(plain), draft_model=str(folder)))
    with pytest.raises(TandemError, match="is a draft model"):
        open_config(EngineSettings(str(drafter)))
    assert open_config(EngineSettings(str(plain), draft_model=str(folder), num_speculative_tokens=0)).draft is None


def test_tensor_parallel_ranks_each_hold_half_of_the_layers_projections_and_state(plain, drafter):
    flags = {"draft_model": str(drafter), "draft_quantization": "int8"}
    (_, _, [whole]), (checkpoint, plan, halves) = (load_all(plain, tp, **flags) for tp in (1, 2))
    assert_planned_bytes(plan, halves)
    for name in ("out", "down"):
        parts = [real(getattr(weights.dflash.layers[1], name)) for weights in halves]
        assert torch.equal(torch.cat(parts, dim=1), real(getattr(whole.dflash.layers[1], name)))
    rings = [drafter_spec(checkpoint.config, "float32", own).slot_state for own in (None, plan.shards[0].draft)]
    assert rings[0]["dflash.layers.0.kv"].nbytes == 2 * rings[1]["dflash.layers.0.kv"].nbytes


def test_the_plan_follows_the_block_size(tmp_path):
    def capacity(block_size, **flags):
        folder = write_config(
            tmp_path / f"{block_size}{len(flags)}", dflash_document(HYBRID_FP8, block_size=block_size)
        )
        return plan_memory(*describe(tmp_path, HYBRID_FP8, draft_model=folder, **flags), CARDS, 2, 1).capacity

    wide = capacity(16)
    assert (wide.depths, wide.max_copy_tokens, wide.draft_vocab_size) == ((0, 3, 15), 15, 248320)
    assert [wide.shape_for([16] * count).rows for count in (1, 4)] == [16, 64]
    assert capacity(3).depths == (0, 2)
    assert capacity(8, num_speculative_tokens=7).depths == (7,)
    with pytest.raises(TandemError, match="proposes 3 tokens at most"):
        capacity(4, num_speculative_tokens=4)


def test_a_published_drafter_is_named_while_mtp_drafts(tmp_path):
    def notes(name, **flags):
        (tmp_path / name).mkdir(exist_ok=True)
        return " ".join(plan_memory(*describe(tmp_path / name, HYBRID_FP8, **flags), CARDS, 2, 1).notes)

    assert "--draft-model z-lab/Qwen3.8-27B-DFlash2" in notes("qwen3.8-27b-fp8")
    assert "DFlash" not in notes("Qwen3.6-27B") + notes("qwen3.8-27b-fp8", num_speculative_tokens=0)


@needs_shared
def test_the_real_config_gives_the_published_parameter_count_and_8_bits_on_cards():
    def last_stage(**flags):
        folder = SHARED / "qwen3.8-27b"
        settings = EngineSettings(
            str(folder / "fp8"), draft_model=str(folder / "dflash2"), load_format="dummy", **flags
        )
        checkpoint = open_checkpoint(settings)
        parts = [part for param in checkpoint.draft.params.values() for part in param.parts]
        assert (len(parts), sum(part.shape[0] * part.width for part in parts)) == (81, 1_924_404_480)
        return plan_memory(checkpoint, settings, CARDS, 2, 1).ranks[1]

    projections = 5120 * 25600 + 5 * 5120 * (2 * 4096 + 2 * 1024 + 3 * 17408) // 2
    usual, dense = last_stage(), last_stage(draft_quantization="none")
    assert dense.weight_bytes - usual.weight_bytes == pytest.approx(projections, rel=0.002)
    assert usual.draft_bytes < 1.4e9


@needs_shared
def test_the_trained_miniature_is_used_whole():
    checkpoint, plan, ranks = load_all(MODELS / "mini-fp8", 1, 2, draft_model=str(MODELS / "mini-dflash2"))
    config = checkpoint.config.dflash
    assert (config.taps, config.window, config.block_size, len(config.rope.axes)) == ((1, 3, 6), 128, 8, 64)
    assert not checkpoint.draft.stored_catalog.skipped and len(ranks[1].dflash.layers) == 3
    assert_planned_bytes(plan, ranks)
