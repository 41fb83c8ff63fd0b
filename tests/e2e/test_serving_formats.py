import httpx
import pytest

from tests.support.models.checkpoints import oracle, oracle_logits
from tests.support.server import serve


def test_a_packed_checkpoint_is_served_in_the_planned_memory_with_the_oracles_logits(converted):
    folder, twin = converted("gptq-asymmetric")
    tokens, model = list(range(40, 60)), oracle(twin)
    with serve(folder, "-pp", "2", "--kv-cache-tokens", "2048", "--max-num-seqs", "2") as server:
        ranks = httpx.get(f"{server.url}/status").json()["ranks"]
        request = {"prompt": tokens, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        answer = httpx.post(f"{server.url}/v1/completions", json=request, timeout=120).json()
    for rank in ranks:
        assert rank["memory_bytes"] == pytest.approx(rank["planned_bytes"], rel=0.002)
    expected = []
    for _ in range(6):
        best = oracle_logits(model, tokens)[-1].log_softmax(-1).max(-1)
        tokens.append(int(best.indices))
        expected.append(float(best.values))
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
