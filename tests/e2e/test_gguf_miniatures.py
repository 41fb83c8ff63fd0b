"""Serves the miniatures that llama.cpp's tools wrote, and compares them with transformers on the unpacked weights."""

import json
import os
import runpy
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from tests.support.models.checkpoints import oracle, oracle_logits
from tests.support.models.gguf_files import Converter
from tests.support.server import serve
from tests.support.shared import MODELS, SHARED, needs_shared

pytestmark = needs_shared
TOWER = MODELS / "gguf/mmproj-mini-F16.gguf"
FLAGS = ("--num-speculative-tokens", "3", "--kv-cache-tokens", "8192", "--max-num-seqs", "16")
LAYOUTS = {"one rank": (), "TP2": ("-tp", "2"), "PP2": ("-pp", "2")}
FILES = {"mini-UD-Q4_K_XL": "mini-bf16", "mini-Q4_0": "mini-bf16", "mini-moe-Q4_K_M": "mini-moe-bf16"}
"""Each file, and the checkpoint that it was made from."""


def assert_logits_match(server, name, folder):
    converter = Converter(MODELS / FILES[name])
    model = oracle(converter.unpack([MODELS / f"gguf/{name}.gguf", TOWER], folder / "unpacked"))
    tokens = httpx.post(f"{server.url}/tokenize", json={"prompt": "Tell me a story about the fox."}).json()["tokens"]
    request = {"prompt": tokens, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 5}
    answer = httpx.post(f"{server.url}/v1/completions", json=request, timeout=300).json()["choices"][0]["logprobs"]
    for found in answer["top_logprobs"]:
        best = oracle_logits(model, tokens)[-1].log_softmax(-1).topk(2)
        tokens.append(int(best.indices[0]))
        torch.testing.assert_close(torch.tensor(sorted(found.values())[:-3:-1]), best.values, atol=0.02, rtol=0)


def test_a_file_is_served_with_the_oracles_logits(tmp_path):
    with serve(MODELS / "gguf/mini-UD-Q4_K_XL.gguf", *FLAGS) as server:
        assert_logits_match(server, "mini-UD-Q4_K_XL", tmp_path)


@pytest.mark.skipif(not os.environ.get("TANDEM_TEST_SLOW"), reason="set TANDEM_TEST_SLOW=1")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FILES)
def test_known_answers_and_logits_in_every_layout(name, layout, tmp_path):
    fault = runpy.run_path(SHARED / "conformance.py")["fault"]
    file, groups = ("cases-moe.json", ["text"]) if "moe" in name else ("cases.json", ["text", "vision"])
    cases = [case for case in json.loads((MODELS / file).read_bytes()) if case["group"] in groups]
    path = MODELS / f"gguf/{name}.gguf"
    with serve(path, *FLAGS, *LAYOUTS[layout]) as server, ThreadPoolExecutor(16) as pool:
        assert_logits_match(server, name, tmp_path)
        faults = list(pool.map(lambda case: fault(f"{server.url}/v1", str(path), case, False), cases))
    assert cases and not any(faults), faults
