"""Screening the vocabulary with a 4-bit output head must change no token."""

import gc
from dataclasses import replace

import pytest
import torch
from msgspec import structs

from benchmarks.support.lone_rank import lone_rank
from tandem.contracts.request import Sampling
from tandem.contracts.step import Decode
from tandem.kernels import backends
from tandem.kernels.matrix import Matrix
from tandem.kernels.reference import head as reference
from tandem.loader.low_bit_head import make_low_bit_head
from tandem.model.screened_head import ScreenedHead
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tandem.worker.kernel_selection import KernelSelector
from tests.support.models.checkpoints import write_checkpoint
from tests.support.rig import VOCAB, Rig, Run
from tests.support.served import ids
from tests.support.shared import MODELS, needs_shared

USUAL = Sampling(seed=3, temperature=4.0, top_k=20)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture(scope="module")
def plain(model):
    return Rig(model)


@pytest.fixture(scope="module")
def screening(model):
    return Rig(model, screen_head=True)


@pytest.fixture
def screened_steps(monkeypatch):
    steps, screen = [], ScreenedHead.screen
    monkeypatch.setattr(ScreenedHead, "screen", lambda *given: steps.append(screen(*given)))
    return steps


def text(rig, sampling, count=25):
    return Run(rig, ids(10), sampling).prefill().generate(count).output[:count]


@pytest.mark.parametrize(
    ("changes", "screens"),
    [
        ({}, True),
        ({"temperature": 0.0, "top_k": 0}, True),
        ({"top_k": 5, "top_p": 0.8, "min_p": 0.1}, True),
        ({"top_k": 21}, False),
        ({"top_k": 0, "top_p": 0.9}, False),
        ({"presence_penalty": 1.5}, False),
        ({"repetition_penalty": 1.3}, False),
        ({"logit_bias": ((7, 9.0),)}, False),
        ({"min_tokens": 9}, False),
    ],
)
def test_the_text_is_the_same_and_only_requests_for_the_best_tokens_are_screened(
    plain, screening, screened_steps, changes, screens
):
    sampling = replace(USUAL, **changes)
    assert text(screening, sampling) == text(plain, sampling)
    assert bool(screened_steps) == screens


def test_a_step_with_a_grammar_mask_reads_the_whole_head(screening, screened_steps):
    only_token_3 = (1 << 3).to_bytes(VOCAB // 8, "little")
    run = Run(screening, ids(10), USUAL).prefill()
    [output] = screening.step(decodes=[Decode(run.slot, 0, run.position, run.tokens[-1:], [only_token_3])])
    assert run.take(output) == [3] and not screened_steps
    assert run.verify() and screened_steps


def test_two_ranks_screen_their_parts_of_a_padded_vocabulary(model, plain, screened_steps):
    pair = Rig(model, screen_head=True, tensor_parallel_size=2)
    assert [runner.decode.screened_head.real_tokens for runner in pair.rank.runners] == [256, 128]
    screened_steps.clear()
    assert text(pair, USUAL) == text(plain, USUAL) and screened_steps


@pytest.mark.parametrize("fault", ["no rescoring", "no margin", "not finite"])
def test_screening_that_fails_its_self_test_is_not_used(model, plain, monkeypatch, fault):
    if fault == "no margin":
        monkeypatch.setattr(reference, "MARGIN", 0.0)
    else:
        broken = {"no rescoring": lambda *_: None, "not finite": lambda logits, *_: logits.fill_(torch.nan)}[fault]
        monkeypatch.setattr(KernelSelector, "rescore_kernels", [(backends.REFERENCE, broken)])
    rig = Rig(model, screen_head=True)
    assert rig.rank.decode.screened_head is None and text(rig, USUAL) == text(plain, USUAL)


@pytest.mark.parametrize(("screened_seconds", "serves"), [(0.5, True), (2.0, False)])
def test_unless_it_is_asked_for_screening_must_be_faster(model, monkeypatch, tmp_path, screened_seconds, serves):
    def seconds(self, run, replayed):
        return screened_seconds if any(isinstance(argument, ScreenedHead) for argument in run.args) else 1.0

    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(KernelSelector, "seconds", seconds)
    settings = EngineSettings(str(model), devices=("cpu",), max_model_len=64)
    deployment = prepare(replace(settings, screen_head=True))
    runner = lone_rank(structs.replace(deployment, settings=settings))
    gc.unfreeze()
    assert (runner.decode.screened_head is not None) == serves
    assert runner.allocated_bytes == deployment.placements[0].planned_bytes


@needs_shared
def test_a_quantised_head_is_not_screened_and_the_plan_says_so(caplog):
    caplog.set_level("INFO")
    deployment = prepare(EngineSettings(str(MODELS / "mini-int8-ov"), devices=("cpu",), screen_head=True))
    assert not deployment.placements[0].may_screen_head and "--screen-head has no effect" in caplog.text


def test_few_tokens_are_rescored_even_if_the_rows_share_a_large_part():
    generator = torch.Generator().manual_seed(0)
    head = torch.randn((8000, 256), generator=generator) + 5 * torch.randn(256, generator=generator)
    hidden, low_bit = torch.randn((16, 256), generator=generator), make_low_bit_head(Matrix("dense", head))
    screened = hidden @ low_bit.matrix.dequantize(torch.float32).T + low_bit.mean_logits(hidden)
    logits = screened.clone()
    reference.rescore(logits, hidden, head, low_bit.errors)
    assert torch.equal(logits.topk(20).indices, (hidden @ head.T).topk(20).indices)
    assert 20 < (logits != screened).sum(1).max() < 400
