"""A real model, by its name on the hub, answers the official client."""

import openai
import pytest
from huggingface_hub import snapshot_download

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
