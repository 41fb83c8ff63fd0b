"""The trained miniatures' known answers, through HTTP. Set TANDEM_TEST_SLOW=1 for every format and layout."""

import json
import os
import subprocess
import sys

import httpx
import pytest

from tests.support import acceptance
from tests.support.server import serve
from tests.support.shared import MODELS, SHARED, needs_shared

pytestmark = needs_shared

LAYOUTS = {"one": (), "tp2": ("-tp", 2), "pp2": ("-pp", 2), "tp2pp2": ("-tp", 2, "-pp", 2)}
PACKED = {
    "int8-ov": ("mini-int8-ov",),
    "int4-ov": ("mini-int4-ov",),
    "awq-int4": ("mini-awq-int4",),
    "gptq-int4": ("mini-gptq-int4",),
    "ct-int4": ("mini-ct-int4",),
    "on-load-fp8": ("mini-bf16", "--quantization", "fp8"),
    "on-load-int8": ("mini-bf16", "--quantization", "int8"),
}
slow = pytest.mark.skipif(not os.environ.get("TANDEM_TEST_SLOW"), reason="takes minutes; set TANDEM_TEST_SLOW=1")


def on_cpu(folder, layout, drafts, *flags):
    devices = ",".join(["cpu"] * 2 ** (len(LAYOUTS[layout]) // 2))
    return serve(MODELS / folder, "--devices", devices, *LAYOUTS[layout], "--num-speculative-tokens", drafts, *flags)


def conform(base, groups):
    command = [sys.executable, SHARED / "conformance.py", base, "--groups", groups]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def assert_reference_acceptance(url):
    """Within 3 points of a reference MTP head, case by case."""
    cases = [case for case in json.loads((MODELS / "cases.json").read_text("utf-8")) if "three_drafts" in case]
    assert cases
    for case in cases:
        reply = httpx.post(f"{url}/v1{case['path']}", json=case["body"] | {"temperature": 0}, timeout=300).json()
        assert reply["choices"][0]["message"]["content"] == case["expect"]["text"]
        reference = case["three_drafts"]["accepted"] / (3 * case["three_drafts"]["steps"])
        assert reply["timings"]["draft_n_accepted"] / reply["timings"]["draft_n"] == pytest.approx(reference, abs=0.03)


def test_drafts_are_accepted_as_often_as_the_reference_heads_across_stages():
    with on_cpu("mini-bf16", "pp2", 3) as server:
        assert_reference_acceptance(server.url)


@slow
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("folder", "groups"), [("mini-bf16", "text,logprobs"), ("mini-fp8", "text")])
def test_official_formats_in_every_layout(folder, groups, layout, drafts):
    with on_cpu(folder, layout, drafts) as server:
        conform(f"{server.url}/v1", groups)
        if drafts:
            assert_reference_acceptance(server.url)


@slow
@pytest.mark.parametrize("layout", ["one", "tp2", "pp2"])
def test_reasoning_tools_and_vision_at_both_bases(layout):
    with on_cpu("mini-bf16", layout, 3) as server:
        for base in ("v1", "v3"):
            conform(f"{server.url}/{base}", "text,reasoning,tools,vision")


@slow
@pytest.mark.parametrize("layout", ["one", "tp2", "pp2"])
@pytest.mark.parametrize("name", PACKED)
def test_packed_formats(name, layout):
    folder, *flags = PACKED[name]
    with on_cpu(folder, layout, 3, *flags) as server:
        conform(f"{server.url}/v1", "text")


@pytest.mark.parametrize("layout", ["pp2", pytest.param("one", marks=slow), pytest.param("tp2", marks=slow)])
def test_dflash_accepts_exactly_what_its_authors_code_does_cold_and_after_a_cache_hit(layout):
    cases = json.loads((MODELS / "mini-dflash2/acceptance.json").read_text("utf-8"))
    flags = ("--draft-model", MODELS / "mini-dflash2", "--max-copy-tokens", 0, "--dtype", "float32")
    with on_cpu("mini-bf16", layout, 7, *flags) as server:
        for case in cases:
            rounds = case["accepted_in_each_round"]
            cold, cached = (acceptance.ask(server.url, case) for _ in range(2))
            assert cold[:4] == cached[:4] == (case["text"], case["completion_tokens"], sum(rounds), len(rounds))
            assert cached.cached_tokens > cold.cached_tokens


@slow
@pytest.mark.parametrize("link", ["shm-staged", "gloo"])
@pytest.mark.parametrize("layout", ["tp2", "pp2", "tp2pp2"])
def test_the_other_transports(layout, link):
    with on_cpu("mini-bf16", layout, 3, "--link", link) as server:
        conform(f"{server.url}/v1", "text")


@slow
def test_two_replicas():
    with serve(MODELS / "mini-bf16", "--devices", "cpu,cpu", "-dp", 2) as server:
        conform(f"{server.url}/v1", "text")
