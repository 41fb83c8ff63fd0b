"""The real Claude Code and Codex, driven by a scripted model. They are pointed at loopback, with telemetry off.

npm install --prefix DIR @anthropic-ai/claude-code @openai/codex
TANDEM_TEST_AGENTS=DIR pytest tests/api/test_real_agents.py
"""

import base64
import json
import logging
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise

import pytest

from tests.support import mcp_server
from tests.support.pdfs import pdf
from tests.support.scripted import call, png_base64, scripted_server
from tests.support.shared import MODELS, needs_shared

AGENTS = os.environ.get("TANDEM_TEST_AGENTS")
pytestmark = [needs_shared, pytest.mark.skipif(not AGENTS, reason="TANDEM_TEST_AGENTS names no npm folder")]

TASK, SUBTASK = "Survey the wood.", "Look for elms."
LOOPBACK_ONLY = {"HTTP_PROXY": "", "HTTPS_PROXY": "", "NO_PROXY": "*", "DO_NOT_TRACK": "1"}


class ScriptedModel:
    """Takes the next step of the conversation that a prompt belongs to."""

    def __init__(self, engine, steps):
        self.turns = defaultdict(list)
        self._engine, self._submit, self._steps = engine, engine.submit, steps
        engine.submit = self.submit

    def submit(self, request):
        prompt = self._engine.tokenizer.decode(request.prompt, skip_special_tokens=False)
        asked = "".join(turn for turn in prompt.split("<|im_start|>") if turn.startswith("user"))
        task = next((task for task in (SUBTASK, TASK) if task in asked and "<tools>" in prompt), None)
        steps = self._steps.get(task, ["Fine."])
        step = steps[min(len(self.turns[task]), len(steps) - 1)]
        self._engine.say("Next.\n</think>\n\n" + (step(prompt) if callable(step) else step), step=8)
        generation = self._submit(request)
        self.turns[task].append((prompt, generation))
        return generation

    def assert_later_turns_hit_the_cache(self):
        for task, steps in self._steps.items():
            generations = [generation for _, generation in self.turns[task]]
            print(task, [(each.cached, len(each.request.prompt)) for each in generations])
            assert len(generations) >= len(steps)
            for earlier, later in pairwise(generations):
                assert later.cached >= len(earlier.request.prompt) - 8


@pytest.fixture
def api(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tandem")
    (tmp_path / "home").mkdir()
    (tmp_path / "trees.pdf").write_bytes(pdf("Nine oaks by the river"))
    (tmp_path / "leaf.png").write_bytes(base64.b64decode(png_base64("green")))
    with scripted_server(MODELS / "mini-bf16", 1_000_000, served_model_names=("qwen", "gpt-5.5")) as client:
        yield client
    log = "\n".join(record.getMessage() for record in caplog.get_records("call"))
    assert "prompt tokens" in log and "refused" not in log and "as a note" not in log


def run(folder, program, *arguments, **environment):
    home = str(folder / "home")
    kept = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
    done = subprocess.run(
        [shutil.which(program, path=os.path.join(AGENTS, "node_modules", ".bin")), *arguments],
        env=kept | LOOPBACK_ONLY | {"HOME": home, "USERPROFILE": home, "CODEX_HOME": home} | environment,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def test_claude_code(api, tmp_path):
    steps = [
        call("Read", file_path=str(tmp_path / "trees.pdf")),
        call("Read", file_path=str(tmp_path / "leaf.png")),
        call("ToolSearch", query="select:mcp__forest__count_oaks"),
        call("mcp__forest__count_oaks", wood="north"),
        call("Agent", description="Elms", prompt=SUBTASK, subagent_type="general-purpose", run_in_background=False),
        "All done.",
    ]
    model = ScriptedModel(api.engine, {TASK: steps, SUBTASK: [steps[0], "Three elms."]})
    servers = {"mcpServers": {"forest": {"command": sys.executable, "args": [mcp_server.__file__]}}}
    output = run(
        tmp_path,
        "claude",
        *("-p", TASK, "--mcp-config", json.dumps(servers), "--allowedTools", "Read,Agent,mcp__forest__count_oaks"),
        ANTHROPIC_BASE_URL=api.url,
        ANTHROPIC_AUTH_TOKEN="unused",
        ENABLE_TOOL_SEARCH="true",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_TELEMETRY="1",
        DISABLE_ERROR_REPORTING="1",
        DISABLE_AUTOUPDATER="1",
    )
    (first, _), *_, (last, generation) = model.turns[TASK]
    assert "All done." in output and "Counts every oak" not in first and len(generation.request.images) == 1
    assert all(text in last for text in ("Nine oaks by the river", "Counts every oak", "417 oaks", "Three elms."))
    model.assert_later_turns_hit_the_cache()


@pytest.mark.parametrize("name", ["qwen", "gpt-5.5"])
def test_codex(api, tmp_path, name):
    """It reads no PDFs, and defers tools only for the names of models that it knows."""
    searches = name != "qwen"
    look = call("view_image", path=str(tmp_path / "leaf.png"))
    steps = [
        look,
        *[call("tool_search", query="count oaks")] * searches,
        call("mcp__forest__count_oaks", wood="north"),
        call("collaboration__spawn_agent", task_name="ranger", message=SUBTASK, fork_turns="none"),
        call("collaboration__wait_agent", timeout_ms=60_000),
        "All done.",
    ]
    model = ScriptedModel(api.engine, {TASK: steps, SUBTASK: [look, "Three elms."]})
    (tmp_path / "home/config.toml").write_text(
        f"""
        model = "{name}"
        model_provider = "tandem"
        model_context_window = 1000000
        web_search = "disabled"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}
        model_providers.tandem = {{ name = "Tandem", base_url = "{api.url}/v1", wire_api = "responses" }}
        mcp_servers.forest = {{ command = '{sys.executable}', args = ['{mcp_server.__file__}'], required = true }}
        [features]
        multi_agent_v2 = true
        apps = false
        plugins = false
        remote_plugin = false
        daemon_auto_start = false
        daemon_updates = false
        shell_snapshot = false
        """,
        encoding="utf-8",
    )
    output = run(tmp_path, "codex", "exec", "--skip-git-repo-check", TASK)
    (first, _), *_, (last, generation) = model.turns[TASK]
    assert "All done." in output and ("Counts every oak" in first) != searches and len(generation.request.images) == 1
    assert all(text in last for text in ("Counts every oak", "417 oaks", "Three elms."))
    model.assert_later_turns_hit_the_cache()
