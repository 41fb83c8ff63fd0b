"""The experts of a mixture-of-experts checkpoint: every format, their split among ranks, and what is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem.checkpoint.open import open_checkpoint, open_config
from tandem.errors import TandemError
from tandem.settings import EngineSettings
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.formats import convert_checkpoint, separate_experts
from tests.support.models.loading import load_all, real, tensors_of

EXPERTS = 3
MLP = "model.language_model.layers.0.mlp"


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    sizes = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 384, "hidden_size": 128}
    folder = tmp_path_factory.mktemp("moe")
    return write_checkpoint(folder, layers=1, vision=True, num_experts=EXPERTS, num_experts_per_tok=2, **sizes)


def changed_copy(folder, target, change):
    shutil.copytree(folder, target)
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, target / "model.safetensors")
    return target


def joined(ranks, bank):
    """The first layer's gate, up and down of a bank, as [experts, outputs, inputs] from all the ranks' parts."""
    banks = [getattr(weights.layers[0].mlp.experts, bank) for weights in ranks]
    return [
        torch.cat([real(getattr(own, name)).unflatten(0, (own.count, -1)) for own in banks], dim)
        for name, dim in (("gate", 1), ("up", 1), ("down", 2))
    ]


def assert_holds(folder, twin, tp):
    """The ranks hold exactly the twin's experts and router, in the bytes that were planned."""
    _, plan, ranks = load_all(folder, tp=tp, num_speculative_tokens=0)
    stored = {name: tensor.float() for name, tensor in load_file(twin / "model.safetensors").items()}
    routed = [*stored[f"{MLP}.experts.gate_up_proj"].chunk(2, 1), stored[f"{MLP}.experts.down_proj"]]
    shared = [stored[f"{MLP}.shared_expert.{name}_proj.weight"][None] for name in ("gate", "up", "down")]
    torch.testing.assert_close(joined(ranks, "routed") + joined(ranks, "shared"), routed + shared, atol=1e-6, rtol=0)
    router = torch.cat((stored[f"{MLP}.gate.weight"], stored[f"{MLP}.shared_expert_gate.weight"]))
    for weights, planned in zip(ranks, plan.ranks, strict=True):
        torch.testing.assert_close(real(weights.layers[0].mlp.router), router, atol=1e-6, rtol=0)
        assert sum(tensor.nbytes for tensor in tensors_of(weights)) == planned.weight_bytes
    return ranks[0].layers[0].mlp.experts


@pytest.mark.parametrize("tp", [1, 2])
def test_fused_experts(fused, tp):
    assert assert_holds(fused, fused, tp).routed.width == 256 // tp


@pytest.mark.parametrize("format", ["fp8", "gptq", "auto-round", "awq", "ct-int4-asymmetric", "ct-int8", "ct-fp8"])
def test_quantised_experts_stay_packed_when_halved_and_the_config_predicts_it(fused, tmp_path, format):
    folder, twin = convert_checkpoint(fused, tmp_path / "model", format)
    assert all(matrix.format != "dense" for matrix in assert_holds(folder, twin, tp=2).matrices)
    read = open_config(EngineSettings(str(folder))).catalog.formats
    (folder / "model.safetensors").unlink()
    predicted = open_config(EngineSettings(str(folder))).catalog.formats
    assert all(predicted[name].format == read[name].format for name in read if ".mlp." in name)


def test_each_tensor_has_its_own_format(fused, tmp_path):
    """The router is packed, and the shared expert and one projection of one routed expert are not."""
    quantized = r"(?!.*experts\.1\.up).*mlp\.(experts\..*|gate\.weight)"
    folder, twin = convert_checkpoint(fused, tmp_path / "model", "gptq", quantized=quantized)
    experts = assert_holds(folder, twin, tp=1)
    assert "layers.0.mlp.experts.*.up_proj" in open_config(EngineSettings(str(folder))).catalog.notes[0]
    assert [matrix.format for matrix in experts.matrices] == ["int4", "dense", "int4", "dense", "dense", "dense"]


def test_fused_fp8_experts(fused, tmp_path):
    def fuse(tensors):
        for name, projections in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
            for suffix in ("", "_scale_inv"):
                names = [f"{MLP}.experts.{one}.{own}.weight{suffix}" for one in range(EXPERTS) for own in projections]
                stacked = torch.cat([tensors.pop(name) for name in names])
                tensors[f"{MLP}.experts.{name}{suffix}"] = stacked.unflatten(0, (EXPERTS, -1))
        return tensors

    folder, twin = convert_checkpoint(fused, tmp_path / "model", "fp8")
    assert assert_holds(changed_copy(folder, tmp_path / "fused", fuse), twin, tp=2).routed.up.format == "fp8_block"


@pytest.mark.parametrize(("quantization", "error"), [("fp8", 0.04), ("int8", 0.01), ("int4", 0.12)])
def test_quantising_at_load_gives_the_same_experts_in_every_split(fused, quantization, error):
    whole, halves = (load_all(fused, tp=tp, quantization=quantization)[2] for tp in (1, 2))
    assert all(matrix.format.startswith(quantization) for matrix in halves[1].mtp.layer.mlp.experts.matrices)
    assert whole[0].layers[0].mlp.router.format == "dense"
    originals = joined(load_all(fused)[2], "routed")
    for one, two, original in zip(joined(whole, "routed"), joined(halves, "routed"), originals, strict=True):
        assert torch.equal(one, two) and (one - original).norm() < error * original.norm()


@pytest.mark.parametrize(
    "name", ["experts.0.up_proj", "experts.2.up_proj", "shared_expert.down_proj", "shared_expert_gate", "gate"]
)
def test_a_missing_tensor_is_named(fused, tmp_path, name):
    def drop(tensors):
        return {key: value for key, value in separate_experts(tensors).items() if key != f"{MLP}.{name}.weight"}

    with pytest.raises(TandemError, match=rf"layers\.0\.mlp\.{name}\.weight is missing"):
        open_checkpoint(EngineSettings(str(changed_copy(fused, tmp_path / "model", drop))))


def test_a_missing_fused_tensor_is_named(fused, tmp_path):
    def drop(tensors):
        return {key: value for key, value in tensors.items() if key != f"{MLP}.experts.gate_up_proj"}

    with pytest.raises(TandemError, match=r"layers\.0\.mlp\.experts\.gate_up_proj \(or.* is missing"):
        open_checkpoint(EngineSettings(str(changed_copy(fused, tmp_path / "model", drop))))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda down: {"experts.down_proj": down[:2]}, r"down_proj has the shape \[2, 128, 256\].*3 experts"),
        (lambda down: {"experts.down_proj": down.mT.contiguous()}, r"down_proj has the shape \[256, 128\]"),
        (lambda down: {"experts.1.down_proj.weight": down[1]}, r"experts\.1\.down_proj\.weight is also part of"),
        (lambda down: {"experts.3.down_proj.weight": down[1]}, r"experts\.3\.down_proj\.weight has no place"),
    ],
    ids=["too few", "transposed", "twice", "too many"],
)
def test_experts_that_contradict_the_config_are_refused(fused, tmp_path, change, cause):
    def apply(tensors):
        return tensors | {f"{MLP}.{key}": value for key, value in change(tensors[f"{MLP}.experts.down_proj"]).items()}

    with pytest.raises(TandemError, match=cause):
        open_checkpoint(EngineSettings(str(changed_copy(fused, tmp_path / "model", apply))))


def test_more_chosen_experts_than_exist_are_refused(fused):
    with pytest.raises(TandemError, match="num_experts_per_tok is 4, but there are only 3"):
        open_config(EngineSettings(str(fused), hf_overrides={"num_experts_per_tok": 4}))


@pytest.mark.parametrize(
    ("format", "held"), [("openvino-fp16", "dense"), ("openvino", "int8"), ("openvino-int4", "int4")]
)
def test_openvino_experts_stay_packed_when_halved(fused, tmp_path, format, held):
    experts = assert_holds(*convert_checkpoint(fused, tmp_path / "model", format), tp=2)
    assert {matrix.format for matrix in experts.matrices} == {held}
