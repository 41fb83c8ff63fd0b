"""Mixture-of-experts models through HTTP. Set TANDEM_TEST_SLOW=1 for every miniature in every layout."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from tests.e2e.test_miniature import on_cpu, slow
from tests.support.models.checkpoints import MOE, oracle, oracle_logits, write_checkpoint
from tests.support.served import Client, ids, together
from tests.support.server import serve
from tests.support.shared import MODELS, SHARED, needs_shared


@pytest.mark.parametrize("split", ["-tp", "-pp"])
def test_log_probabilities_match_transformers_on_two_ranks(tmp_path, split):
    folder = write_checkpoint(tmp_path, layers=3, **MOE)
    flags = ("--num-speculative-tokens", 3, "--max-num-batched-tokens", 40, "--max-model-len", 256)
    with serve(folder, "--devices", "cpu,cpu", split, 2, *flags) as server:
        client = Client(server, oracle(folder))
        replies = together(*(partial(client.ask, ids(length, seed=length), 12, logprobs=0) for length in (3, 70)))
    for reply in replies:
        logits = oracle_logits(client.model, reply.prompt + reply.tokens[:-1])[len(reply.prompt) - 1 :]
        expected = logits.log_softmax(-1)[torch.arange(len(logits)), reply.tokens]
        torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=2e-4, rtol=0)


@needs_shared
@pytest.mark.parametrize(
    ("folder", "layout", "groups"),
    [
        ("mini-moe-bf16", "one", "logprobs"),
        pytest.param("mini-moe-bf16", "one", "text,reasoning,tools,vision", marks=slow),
        *(pytest.param("mini-moe-bf16", layout, "text,logprobs", marks=slow) for layout in ("tp2", "pp2")),
        *(
            pytest.param(folder, layout, "text", marks=slow)
            for folder in ("mini-moe-fp8", "mini-moe-gptq-int4")
            for layout in ("one", "tp2", "pp2")
        ),
    ],
)
def test_the_miniatures_give_their_known_answers_with_drafts(folder, layout, groups):
    with on_cpu(folder, layout, 3) as server:
        command = [sys.executable, SHARED / "conformance.py", f"{server.url}/v1", "--groups", groups]
        done = subprocess.run([*command, "--cases", MODELS / "cases-moe.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
