"""Mixture-of-experts models on one rank in this process, compared with transformers in float32."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem.device.accelerator import Accelerator
from tandem.kernels import backends
from tandem.kernels.moe import MoeBackend
from tandem.kernels.reference.moe import moe
from tandem.worker.warmup import Warmup
from tests.support.models.checkpoints import MOE, QWEN3_MOE, mtp_oracle, oracle, write_checkpoint
from tests.support.models.formats import separate_experts
from tests.support.rig import DEPTH, SLOTS, Rig, Run
from tests.support.served import ids

OTHER_SIZES = {"num_experts": 33, "num_experts_per_tok": 5, "moe_intermediate_size": 20, "hidden_size": 96}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("moe"), layers=2, vision=True, **MOE)


def rewritten(folder, target, change):
    """Returns a rig that serves changed tensors, with the unchanged model as its oracle."""
    write_checkpoint(target, layers=2, vision=True, **MOE)
    changed = change(load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in changed.items()}, target / "model.safetensors")
    rig = Rig(target)
    rig.model = oracle(folder)
    return rig


def assert_prefill_verification_and_decode_match(rig):
    rig.fill_pools_with_nan()
    runs = [Run(rig, ids(142, seed=slot), slot=slot) for slot in range(SLOTS)]
    for lengths in [(1, 130), (10, 1), (130, 10)]:
        outputs = rig.step(chunks=[run.next_chunk(length) for run, length in zip(runs, lengths, strict=True)])
        for run, output in zip(runs, outputs, strict=True):
            run.rows += output.logprobs
    answer = Run(rig, runs[0].tokens, slot=0).prefill().generate_without_drafts(8).output
    runs[1].generate(5).assert_matches_transformers()
    run = Run(rig, runs[0].tokens).prefill()
    for pattern in [(True, True, False), (True,), ()]:
        run.force(pattern, answer)
    run.assert_matches_transformers()


@pytest.mark.parametrize("sizes", [{}, OTHER_SIZES], ids=["6 experts", "33 experts"])
def test_logits_match_transformers(tmp_path, sizes):
    assert_prefill_verification_and_decode_match(Rig(write_checkpoint(tmp_path, layers=3, **MOE | sizes)))


def test_a_model_without_a_shared_expert_matches_transformers(tmp_path):
    rig = Rig(write_checkpoint(tmp_path, "qwen3_moe", layers=2, tied=True, **QWEN3_MOE))
    Run(rig, ids(70)).prefill().generate_without_drafts(4).assert_matches_transformers()


@pytest.mark.parametrize("separate", ["nothing", "mtp."], ids=["fused", "separate"])
def test_drafts_are_those_of_the_mtp_head_however_its_experts_are_stored(folder, tmp_path, separate):
    rig = rewritten(folder, tmp_path, lambda tensors: separate_experts(tensors, separate))
    run, text, mtp = Run(rig, ids(30)).prefill().generate(3), rig.model.model.language_model, mtp_oracle(folder)
    hidden, tokens = text(input_ids=torch.tensor([run.tokens[:-1]])).last_hidden_state[0], list(run.tokens)
    for _ in range(DEPTH):
        hidden = torch.cat((hidden, mtp(text.embed_tokens(torch.tensor(tokens[1:])), hidden)[-1:]))
        tokens.append(int(rig.model.lm_head(hidden[-1]).argmax()))
    assert run.drafts == tokens[-DEPTH:]


def swap_two_experts(tensors):
    for name in ("gate_up_proj", "down_proj"):
        fused = tensors[f"model.language_model.layers.1.mlp.experts.{name}"]
        fused[[1, 4]] = fused[[4, 1]]
    return tensors


def drop_the_shared_expert(tensors):
    tensors["model.language_model.layers.1.mlp.shared_expert.down_proj.weight"].zero_()
    return tensors


@pytest.mark.parametrize("damage", [swap_two_experts, drop_the_shared_expert])
def test_the_comparison_notices_wrong_experts_in_one_layer(folder, tmp_path, damage):
    run = Run(rewritten(folder, tmp_path, damage), ids(20)).prefill().generate(2)
    with pytest.raises(AssertionError, match="not close"):
        run.assert_matches_transformers()


def test_a_wrong_kernel_is_replaced_by_the_fallback_and_the_logits_stay_right(folder, monkeypatch):
    wrong = MoeBackend("wrong", lambda x, ids, weights, experts: moe(x, ids[:, :-1], weights[:, :-1], experts))
    offers = [backends.Backend("wrong", moes=[wrong]), backends.NATIVE]
    monkeypatch.setattr(backends, "backend_loaders", lambda *_: {"library": lambda: offers})
    monkeypatch.setattr(Accelerator, "skips_timing", True)
    rig = Rig(folder)
    block = rig.rank.model._layers[0]._mlp
    assert block._decode is block._batched is backends.NATIVE.moes[0].run
    assert block._prefill is moe and rig.rank.model.context.ops.route is backends.NATIVE.ops["route"]
    assert_prefill_verification_and_decode_match(rig)


@pytest.mark.parametrize("is_first_stage", [True, False])
def test_steps_are_timed_on_rows_that_spread_over_the_experts(tmp_path, is_first_stage):
    rank, touched = Rig(write_checkpoint(tmp_path, layers=2, **MOE | OTHER_SIZES)).rank, []
    if not is_first_stage:
        rank.model.context = replace(rank.model.context, shard=replace(rank.shard, stage=1, stages=2))

    def counting(x, ids, weights, experts):
        touched.append(len(ids[:, :-1].unique()))
        return moe(x, ids, weights, experts)

    rank.model._layers[0]._mlp._decode = counting
    with torch.inference_mode():
        Warmup(rank, rank._groups, rank.decode._capacity, lambda _: None).time_steps()
    assert max(touched) > 3 * OTHER_SIZES["num_experts_per_tok"]
