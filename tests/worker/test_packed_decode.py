"""Decode steps whose sequences have different numbers of rows."""

import pytest
import torch

from tandem.contracts.step import Decode
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.dflash import write_dflash
from tests.support.rig import VOCAB, Rig, Run
from tests.support.served import ids

STEPS = [((7, 7), (0, 0)), ((1, 0), (7, 4)), ((0, 0), (3, 3)), ((6, 2), (7, 7)), ((2, 2), (1, 1))]
"""For each step and each of two sequences: how many drafts it verifies, and how many of them are right."""


@pytest.fixture(scope="module", params=["MTP", "DFlash2"])
def rig(request, tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model"))
    draft_model = str(write_dflash(tmp_path_factory.mktemp("draft"), model)) if request.param == "DFlash2" else None
    return Rig(model, draft_model=draft_model)


def next_decode(run, answer, count, right):
    coming = answer[len(run.output) :][:count]
    drafts = [token if index < right else (token + 1) % VOCAB for index, token in enumerate(coming)]
    return Decode(run.slot, count, run.position, [*run.tokens[run.position :], *drafts])


def test_a_ragged_step_gives_each_sequence_the_tokens_and_drafts_that_it_gets_alone(rig):
    prompts = [ids(60, seed=0), ids(9, seed=1)]
    answers = [Run(rig, prompt).prefill().generate_without_drafts(30).output for prompt in prompts]

    def play(together):
        rig.fill_pools_with_nan()
        with torch.inference_mode():
            for batch in rig.rank.decode.batches.values():
                batch.hidden_out.fill_(torch.nan)
        runs, drafts = [Run(rig, prompt, slot=slot).prefill() for slot, prompt in enumerate(prompts)], []
        for step in STEPS:
            decodes = [next_decode(run, answer, *own) for run, answer, own in zip(runs, answers, step, strict=True)]
            outputs = rig.step(decodes=decodes) if together else [rig.step(decodes=[one])[0] for one in decodes]
            for run, output, (_, right) in zip(runs, outputs, step, strict=True):
                assert len(output.tokens) == right + 1
                run.take(output)
                drafts.append(output.drafts)
        for run, answer in zip(runs, answers, strict=True):
            assert run.output == answer[: len(run.output)]
            run.assert_matches_transformers()
        return drafts

    assert play(together=True) == play(together=False)
