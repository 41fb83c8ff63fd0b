"""Published launch lines for two Arc Pro B70s start a server, with only paths, devices and sizes changed."""

import itertools
import json
import re
import shlex
import shutil
import subprocess

import httpx
import pytest

from tests.support.server import TANDEM, launch
from tests.support.shared import MODELS, SHARED, needs_shared

pytestmark = needs_shared

QUESTION = {"messages": [{"role": "user", "content": "What is 17*23?"}], "temperature": 0, "max_tokens": 200}


def published(containing):
    blocks = (SHARED / "compat.md").read_text(encoding="utf-8").split("```")[1::2]
    return [block.strip() for block in blocks if containing in block]


@pytest.mark.parametrize("index", range(3))
def test_vllm_lines(index):
    lines = published("--speculative-config")
    graphs = re.search(r"--compilation-config ('.*')", lines[0])[1]
    line = re.sub(r"<same JSON[^>]*>", graphs, lines[index]).replace("0.0.0.0", "127.0.0.1")
    line = re.sub(r"--max-model-len \d+", "--max-model-len 2048", line)
    words = [str(MODELS / "mini-fp8") if word == "/model" else word for word in shlex.split(line)]
    variables = {"VLLM_TARGET_DEVICE": "xpu", "VLLM_XPU_ENABLE_XPU_GRAPH": "0", "ZE_AFFINITY_MASK": "0,1"}
    variables |= {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "CCL_ATL_TRANSPORT": "ofi"}
    command = (*TANDEM, "serve", MODELS / "mini-fp8", *words, "--port", "0", "--devices", "cpu,cpu")
    with launch(*command, env=variables) as server:
        url = server.wait_until_ready().url
        name = httpx.get(f"{url}/v1/models").json()["data"][0]["id"]
        reply = httpx.post(f"{url}/v1/chat/completions", json=QUESTION | {"model": name}, timeout=300).json()
        status = httpx.get(f"{url}/status").json()
        assert server.log().count("--block-size") == server.log().count("VLLM_TARGET_DEVICE") == 1
    assert "391" in reply["choices"][0]["message"]["content"]
    given = dict(itertools.pairwise(words))
    assert name == given.get("--served-model-name", str(MODELS / "mini-fp8"))
    assert (status["tensor_parallel_size"], status["dtype"]) == (2, given["--dtype"])
    assert status["prefix_caching"] == ("--enable-prefix-caching" in words)
    assert status["capacity"]["depths"] == [json.loads(given["--speculative-config"])["num_speculative_tokens"]]


def test_ovms_lines(tmp_path):
    folder = shutil.copytree(MODELS / "mini-int8-ov", tmp_path / "my model", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    changes = {"DIR": str(folder), "HETERO:GPU.0,GPU.1": "HETERO:CPU,CPU", "8081": "0"}
    lines = published("ovms --configure")[0].replace("\n  ", " ").splitlines()
    configure, start = ([changes.get(word, word) for word in line.split()] for line in lines)
    subprocess.run([*TANDEM, *configure], check=True)
    with launch(*TANDEM, *start) as server:
        url = server.wait_until_ready().url
        name = httpx.get(f"{url}/v3/models").json()["data"][0]["id"]
        reply = httpx.post(f"{url}/v3/chat/completions", json=QUESTION | {"model": name}, timeout=300).json()
        status = httpx.get(f"{url}/status").json()
    assert "391" in reply["choices"][0]["message"]["content"]
    assert (name, status["pipeline_parallel_size"], status["prefix_caching"]) == ("qwen3.8-27b", 2, False)
    assert status["ranks"][1]["mtp"]
