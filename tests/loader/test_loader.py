import pytest
import torch
from safetensors.torch import load, load_file, save

from tandem.loader import quantize, read
from tandem.loader.load import load_rank
from tandem.settings import EngineSettings
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.formats import FORMATS, convert_checkpoint
from tests.support.models.loading import CPU, leaves, load_all, real, tensors_of
from tests.support.shared import SHARED, needs_shared


def assert_same_values(ranks, expected_ranks):
    for weights, expected in zip(ranks, expected_ranks, strict=True):
        found, wanted = leaves(weights), leaves(expected)
        assert found.keys() == wanted.keys()
        for name in wanted:
            assert torch.equal(real(found[name]), real(wanted[name])), name


def assert_planned_bytes(checkpoint, plan, ranks):
    config = checkpoint.config
    for planned, weights in zip(plan.ranks, ranks, strict=True):
        draft_head = config.vocab_size * config.hidden_size * 4 * planned.shard.mtp
        assert sum(tensor.nbytes for tensor in tensors_of(weights)) == planned.weight_bytes - draft_head
        assert all(tensor.is_contiguous() for tensor in tensors_of(weights))


def test_a_rank_holds_its_heads_in_the_documented_order(plain):
    stored = {name: value.float() for name, value in load_file(plain / "model.safetensors").items()}
    weights = load_all(plain, tp=2)[2][1]

    def tensor(name):
        return stored[f"model.language_model.{name}"]

    net, own = weights.layers[0].mixer, torch.cat([torch.arange(*cut) for cut in ((128, 256), (384, 512), (640, 768))])
    qkv, z = (tensor(f"layers.0.linear_attn.in_proj_{name}.weight") for name in ("qkv", "z"))
    assert torch.equal(net.qkvz.data, torch.cat((qkv[own], z[128:])))
    assert torch.equal(net.ba.data, torch.cat([tensor(f"layers.0.linear_attn.in_proj_{x}.weight")[2:] for x in "ba"]))
    assert torch.equal(net.conv, tensor("layers.0.linear_attn.conv1d.weight")[own, 0].T)
    assert torch.equal(net.decay_rate, tensor("layers.0.linear_attn.A_log")[2:].exp())
    assert torch.equal(net.norm, tensor("layers.0.linear_attn.norm.weight"))
    assert torch.equal(net.out.data, tensor("layers.0.linear_attn.out_proj.weight")[:, 128:])

    layer = weights.layers[1]
    q, k, v = (tensor(f"layers.1.self_attn.{name}_proj.weight") for name in "qkv")
    assert torch.equal(layer.mixer.qkv.data, torch.cat((q[512:], k[128:], v[128:])))
    assert torch.equal(layer.mixer.k_norm, 1 + tensor("layers.1.self_attn.k_norm.weight"))
    gate, up = (tensor(f"layers.1.mlp.{name}_proj.weight")[128:] for name in ("gate", "up"))
    assert torch.equal(layer.mlp.gate_up.data, torch.cat((gate, up)))
    assert torch.equal(weights.head.data, torch.cat((stored["lm_head.weight"][256:], torch.zeros(123, 128))))
    assert torch.equal(weights.mtp.fc.data, stored["mtp.fc.weight"])


def test_stages_hold_only_what_they_use(plain):
    first, last = load_all(plain, pp=2)[2]
    assert first.vision and first.embedding and (first.head, first.mtp, first.final_norm) == (None, None, None)
    assert last.head and last.mtp and last.embedding and last.vision is None
    checkpoint, _, (first, last) = load_all(plain, pp=2, num_speculative_tokens=0, language_model_only=True)
    assert (first.vision, last.mtp, last.embedding) == (None, None, None)
    assert set(checkpoint.catalog.skipped.values()) == {"drafts are off", "images are off"}


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_attention_only_families_keep_plain_norms_and_share_a_tied_head(tmp_path, family):
    folder = write_checkpoint(tmp_path, family, layers=1, tied=True)
    [weights] = load_all(folder)[2]
    assert weights.head is weights.embedding
    assert torch.equal(weights.final_norm, load_file(folder / "model.safetensors")["model.norm.weight"].float())
    assert (weights.layers[0].mixer.q_norm is None) == (family == "llama")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2), (4, 1)])
def test_each_format_loads_exactly_and_stays_packed(converted, format, tp, pp):
    folder, twin = converted(format)
    checkpoint, plan, ranks = load_all(folder, tp, pp)
    assert_same_values(ranks, load_all(twin, tp, pp, layer_partition=(1, 1) if pp == 2 else None)[2])
    assert_planned_bytes(checkpoint, plan, ranks)
    assert all(name.endswith("input_scale") for name in checkpoint.catalog.skipped)
    breaks_blocks = tp == 4 and format in ("fp8", "ct-fp8-block")
    assert any("unpacked" in note for note in plan.notes) == breaks_blocks
    assert (ranks[0].layers[0].mlp.down.format == "dense") == (breaks_blocks or format == "openvino-fp16")


@pytest.mark.parametrize(
    "format", ["fp8", "gptq-asymmetric", "awq", "ct-int4-asymmetric", "ct-int8-packed", "openvino", "openvino-int4"]
)
def test_reading_in_small_pieces_changes_nothing(converted, format, monkeypatch):
    folder, _ = converted(format)
    whole = load_all(folder, 2)[2]
    original, heights = read.read_rows, []
    monkeypatch.setattr(quantize, "PIECE_ELEMENTS", 1)
    monkeypatch.setattr(read, "_SHORT_ROW_BYTES", 0)
    monkeypatch.setattr("tandem.loader.load.read_rows", lambda *args: heights.append(args[1].size) or original(*args))
    assert_same_values(load_all(folder, 2)[2], whole)
    assert max(heights) == 128


@pytest.mark.parametrize("format", ["gptq", "awq", "ct-int4", "fp8"])
def test_short_last_groups_and_packed_tables_load_exactly(tmp_path, format):
    source = write_checkpoint(tmp_path / "source", layers=2, hidden_size=192, intermediate_size=320, vocab_size=389)
    everything = r".*(_proj|in_proj_\w+|lm_head|embed_tokens|fc)\.weight"
    folder, twin = convert_checkpoint(source, tmp_path / "model", format, quantized=everything)
    checkpoint, plan, ranks = load_all(folder, 2)
    assert_same_values(ranks, load_all(twin, 2)[2])
    assert_planned_bytes(checkpoint, plan, ranks)


def test_projections_in_different_formats_stay_apart(plain, tmp_path):
    folder, twin = convert_checkpoint(plain, tmp_path / "model", "gptq", quantized=r".*\.q_proj\.weight")
    ranks = load_all(folder)[2]
    assert [matrix.format for matrix in ranks[0].layers[1].mixer.qkv] == ["int4", "dense"]
    assert_same_values(ranks, load_all(twin)[2])


def test_a_gptq_zero_of_nought_survives_its_offset(tmp_path):
    from safetensors.torch import save_file

    source = write_checkpoint(tmp_path / "source", "llama", layers=1)
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"][::3].abs_()
    save_file({name: value.clone() for name, value in tensors.items()}, source / "new")
    del tensors
    (source / "new").replace(source / "model.safetensors")
    folder, twin = convert_checkpoint(source, tmp_path / "model", "gptq-asymmetric")
    ranks = load_all(folder)[2]
    assert ranks[0].layers[0].mlp.down.zeros.min() == 0
    assert_same_values(ranks, load_all(twin)[2])


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("quantization", ["fp8", "int8", "int4"])
def test_quantising_on_load_gives_the_same_values_in_every_layout(plain, quantization, load_format):
    flags = {"quantization": quantization, "load_format": load_format}
    [whole] = load_all(plain, **flags)[2]
    assert whole.layers[0].mlp.down.format.startswith(quantization) and whole.head.format == "dense"
    for tp in (2, 4):
        checkpoint, plan, ranks = load_all(plain, tp, **flags)
        assert_planned_bytes(checkpoint, plan, ranks)
        for pick in (lambda w: w.layers[0].mlp.down, lambda w: w.layers[0].mixer.out, lambda w: w.mtp.layer.mixer.out):
            assert torch.equal(torch.cat([real(pick(weights)) for weights in ranks], 1), real(pick(whole)))
        gates = [real(weights.layers[1].mlp.gate_up).chunk(2)[0] for weights in ranks]
        assert torch.equal(torch.cat(gates), real(whole.layers[1].mlp.gate_up).chunk(2)[0])
        assert all(torch.equal(weights.final_norm, whole.final_norm) for weights in ranks)


@pytest.mark.parametrize(
    ("format", "quantization"), [("fp8", "int4"), ("fp8", "int8"), ("ct-int8-packed", "fp8"), ("openvino", "int4")]
)
def test_8_bit_weights_convert_as_their_real_values_would(converted, format, quantization):
    folder, twin = converted(format)
    checkpoint, plan, ranks = load_all(folder, 2, quantization=quantization)
    assert ranks[0].layers[0].mlp.down.format.startswith(quantization)
    assert_same_values(ranks, load_all(twin, 2, quantization=quantization)[2])
    assert_planned_bytes(checkpoint, plan, ranks)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tied"), layers=2, tied=True, vision=True, hidden_size=128)


@pytest.mark.parametrize("format", ["fp8", "gptq", "awq", "ct-int4-asymmetric", "ct-int8"])
@pytest.mark.parametrize("stored_as", ["model.language_model.embed_tokens", "lm_head"])
def test_a_tied_head_is_one_packed_table_under_either_name(tied, tmp_path, format, stored_as):
    folder, twin = convert_checkpoint(tied, tmp_path / "model", format, quantized=r".*(_proj|embed_tokens)\.weight")
    path = folder / "model.safetensors"
    tensors = load(path.read_bytes())
    path.write_bytes(
        save({name.replace("model.language_model.embed_tokens", stored_as): tensors[name] for name in tensors})
    )
    ranks = load_all(folder, pp=2)[2]
    assert ranks[1].head is ranks[1].embedding and ranks[1].head.format != "dense"
    assert_same_values(ranks, load_all(twin, pp=2)[2])


@pytest.mark.parametrize("format", ["openvino", "openvino-int4"])
def test_a_tied_openvino_head_is_the_language_models_own_copy(tied, tmp_path, format):
    folder, twin = convert_checkpoint(tied, tmp_path / "model", format)
    checkpoint, plan, ranks = load_all(folder, 2)
    assert not torch.equal(real(ranks[0].head), real(ranks[0].embedding))
    assert_same_values(ranks, load_all(twin, 2)[2])
    assert_planned_bytes(checkpoint, plan, ranks)


def test_asking_for_a_checkpoints_own_quantisation_changes_nothing(converted):
    folder, _ = converted("fp8")
    assert_same_values(load_all(folder, quantization="fp8")[2], load_all(folder)[2])


@pytest.mark.parametrize(("format", "bound"), [("fp8", 0.03), ("int8", 0.008), ("int4", 0.11)])
@pytest.mark.parametrize("shape", [(256, 384), (7, 96), (5, 50)])
def test_quantize_is_as_close_as_its_format_allows(format, bound, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    original = weight.clone()
    values = real(quantize.quantize(weight, format))
    assert torch.equal(weight, original) and not values[3].any()
    assert bound / 3 < (values - weight).norm() / weight.norm() < bound


@pytest.mark.parametrize("format", ["fp8", "gptq", "awq", "ct-int8", "openvino", "openvino-int4"])
def test_dummy_weights_take_the_format_and_size_that_the_config_implies(converted, format):
    folder, _ = converted(format)
    _, plan, [dummy] = load_all(folder, load_format="dummy")
    _, real_plan, [stored] = load_all(folder)
    assert plan.ranks[0].weight_bytes == real_plan.ranks[0].weight_bytes
    assert dummy.layers[0].mlp.down.format == stored.layers[0].mlp.down.format
    assert real(dummy.layers[0].mlp.down).square().sum(1).mean() == pytest.approx(1, rel=0.1)


def test_progress_rises_to_the_bytes_loaded(plain):
    checkpoint, plan, _ = load_all(plain)
    seen = []
    settings = EngineSettings(str(plain))
    weights = load_rank(
        str(plain), checkpoint.config, settings, plan.shards[0], torch.float16, CPU, lambda *now: seen.append(now)
    )
    total = sum(tensor.nbytes for tensor in tensors_of(weights))
    assert seen == sorted(seen) and seen[-1] == (total, total)
    assert (weights.head.data.dtype, weights.final_norm.dtype) == (torch.float16, torch.float32)


@needs_shared
@pytest.mark.parametrize(
    ("name", "bound"),
    [("fp8", 0.04), ("int8-ov", 0.02), *((name, 0.15) for name in ("gptq-int4", "ct-int4", "awq-int4", "int4-ov"))],
)
def test_files_from_the_real_quantisers_are_used_whole_and_match_their_original(name, bound):
    checkpoint, plan, ranks = load_all(SHARED / "models" / f"mini-{name}", 2)
    assert checkpoint.config.has_mtp and checkpoint.config.vision and not checkpoint.catalog.skipped
    assert_planned_bytes(checkpoint, plan, ranks)
    found, original = leaves(ranks[1]), leaves(load_all(SHARED / "models" / "mini-bf16", 2)[2][1])
    for key, leaf in original.items():
        assert (real(found[key]) - real(leaf)).norm() <= bound * real(leaf).norm(), key
