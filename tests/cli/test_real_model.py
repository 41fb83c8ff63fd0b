"""A real model, by its name on the hub, answers the official client, and scores text as transformers does."""

import json
import os

import openai
import pytest
from huggingface_hub import snapshot_download

from tandem.cli.main import main
from tandem.qualify.quality.record import load_record
from tests.support.server import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def hub():
    try:
        snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {type(error).__name__}")


def test_one_rank_and_two_give_the_same_right_answer(hub):
    answers = []
    for devices in ("cpu", "cpu,cpu"):
        with serve(MODEL, "--devices", devices) as server:
            stream = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create(
                model=MODEL,
                messages=[{"role": "user", "content": "What is the capital of France?"}],
                temperature=0,
                max_tokens=12,
                stream=True,
            )
            answers.append("".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices))
    assert "Paris" in answers[0]
    assert answers[1] == answers[0]


@pytest.mark.skipif(not os.environ.get("TANDEM_TEST_SLOW"), reason="set TANDEM_TEST_SLOW=1")
def test_quality_matches_transformers_and_shows_what_int4_loses(hub, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    def quality(server, name, *flags):
        assert main(["quality", server.url, "--out", str(tmp_path / name), *flags]) == 0
        return json.loads((tmp_path / name / "quality.json").read_text("utf-8"))["overall"]

    small, against = ["--devices", "cpu", "--max-model-len", "1024"], ["--against", str(tmp_path / "base")]
    with serve(MODEL, *small) as server:
        base = quality(server, "base", "--tokens", "512")
        same = quality(server, "same", *against)["change"]
    with serve(MODEL, *small, "-q", "int4") as server:
        int4 = quality(server, "int4", *against)["change"]
    assert (same["perplexity_percent"], same["mean_kl"], same["same_likeliest"]) == (0, 0, 1)
    assert int4["perplexity_percent"] > 5 and int4["mean_kl"] > 0.05

    tokens = torch.tensor([load_record(tmp_path / "base").corpus.tokens])
    with torch.no_grad():
        loss = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(tokens, labels=tokens).loss
    print(f"Perplexity: {base['perplexity']} by tandem quality, {loss.exp().item()} by transformers")
    assert base["perplexity"] == pytest.approx(loss.exp().item(), rel=0.005)
