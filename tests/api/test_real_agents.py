"""The real Claude Code, Codex and Qwen Code, driven by a scripted model.

The clients are pointed at loopback, with telemetry and update checks off. A client that is not installed is skipped.

npm install --prefix DIR @anthropic-ai/claude-code @openai/codex @qwen-code/qwen-code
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

from tandem.cli.main import main
from tests.support import mcp_server
from tests.support.pdfs import pdf
from tests.support.scripted import call, png_base64, scripted_server
from tests.support.shared import MODELS, needs_shared

AGENTS = os.environ.get("TANDEM_TEST_AGENTS")
pytestmark = [needs_shared, pytest.mark.skipif(not AGENTS, reason="TANDEM_TEST_AGENTS names no npm folder")]

TASK, SUBTASK = "Survey the wood.", "Look for elms."
LOOPBACK_ONLY = {"HTTP_PROXY": "", "HTTPS_PROXY": "", "NO_PROXY": "*", "DO_NOT_TRACK": "1"}
CODEX_OFFLINE = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", metrics_exporter = "none", trace_exporter = "none" }
features.apps = false
features.plugins = false
features.remote_plugin = false
features.daemon_auto_start = false
features.daemon_updates = false
features.shell_snapshot = false
"""
QWEN_OFFLINE = {
    "general": {"enableAutoUpdate": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
}


def installed(program):
    return AGENTS and shutil.which(program, path=os.path.join(AGENTS, "node_modules", ".bin"))


def needs(program):
    return pytest.mark.skipif(not installed(program), reason=f"{program} is not installed in TANDEM_TEST_AGENTS")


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
        [installed(program), *arguments],
        env=kept | LOOPBACK_ONLY | {"HOME": home, "USERPROFILE": home, "CODEX_HOME": home} | environment,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@needs("claude")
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


@needs("codex")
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
        {CODEX_OFFLINE}
        model_providers.tandem = {{ name = "Tandem", base_url = "{api.url}/v1", wire_api = "responses" }}
        mcp_servers.forest = {{ command = '{sys.executable}', args = ['{mcp_server.__file__}'], required = true }}
        features.multi_agent_v2 = true
        """,
        encoding="utf-8",
    )
    output = run(tmp_path, "codex", "exec", "--skip-git-repo-check", TASK)
    (first, _), *_, (last, generation) = model.turns[TASK]
    assert "All done." in output and ("Counts every oak" in first) != searches and len(generation.request.images) == 1
    assert all(text in last for text in ("Counts every oak", "417 oaks", "Three elms."))
    model.assert_later_turns_hit_the_cache()


def connect(client, api, capsys):
    """Return the settings that `tandem connect` prints."""
    capsys.readouterr()
    assert main(["connect", client, api.url]) == 0
    return capsys.readouterr().out


def run_codex(api, folder, capsys):
    """Run the task with the settings from `tandem connect`. Returns what Codex shows, as pairs of kind and text."""
    (folder / "home/config.toml").write_text(CODEX_OFFLINE + connect("codex", api, capsys), encoding="utf-8")
    output = run(folder, "codex", "exec", "--json", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK)
    items = [event["item"] for event in map(json.loads, output.splitlines()) if event["type"] == "item.completed"]
    return [(item["type"], item.get("text", "").strip()) for item in items]


@needs("codex")
def test_codex_shows_thinking_and_does_not_run_a_fenced_call(api, tmp_path, capsys):
    shown = (
        f"A call looks like this:\n\n```xml\n{call('exec_command', cmd='echo 1 > shown')}\n```\n\nI have not run it."
    )
    ScriptedModel(api.engine, {TASK: [call("exec_command", cmd="echo 1 > made"), shown, "It was run."]})
    items = run_codex(api, tmp_path, capsys)
    assert (tmp_path / "made").exists() and not (tmp_path / "shown").exists()
    assert items[-2:] == [("reasoning", "Next."), ("agent_message", shown)]


@needs("codex")
def test_codex_goes_on_after_its_compaction_overflows_the_context(tmp_path, capsys):
    """Codex drops old items until its request for a summary just fits, which leaves no room for the summary."""
    (tmp_path / "home").mkdir()
    (tmp_path / "trees.csv").write_text("1234,5678,90\n" * 700, encoding="utf-8")
    summary = "The oaks are counted. " + "7" * 10_000
    reads = "\n".join([call("exec_command", cmd="cat trees.csv")] * 3)
    room_for_summaries = []

    with scripted_server(MODELS / "mini-bf16", 65_536) as api:
        engine, submit = api.engine, api.engine.submit

        def answer(request):
            prompt = engine.tokenizer.decode(request.prompt, skip_special_tokens=False)
            if "COMPACTION" in prompt.rpartition("<|im_start|>user")[2]:
                room_for_summaries.append(request.max_tokens)
                text = summary
            else:
                text = "All done." if summary in prompt else reads
            engine.say(f"Next.\n</think>\n\n{text}", step=64)
            return submit(request)

        engine.submit = answer
        items = run_codex(api, tmp_path, capsys)
    print("Tokens left for each summary:", room_for_summaries)
    assert room_for_summaries[0] < len(engine.encode(summary)) < room_for_summaries[-1]
    assert items[-1] == ("agent_message", "All done.")


@needs("qwen")
@pytest.mark.parametrize("own_limit", [False, True], ids=["as printed", "with its own limit"])
def test_qwen_code_gets_past_an_answer_that_the_limit_ends(tmp_path, capsys, own_limit):
    """With no limit in its settings, Qwen Code asks again with a limit that is larger than the rest of the context."""
    (tmp_path / "home/.qwen").mkdir(parents=True)
    with scripted_server(MODELS / "mini-bf16", 81_920) as api:
        settings = json.loads(connect("qwen-code", api, capsys)) | QWEN_OFFLINE
        if own_limit:
            del settings["modelProviders"]["openai"][0]["generationConfig"]["samplingParams"]
        (tmp_path / "home/.qwen/settings.json").write_text(json.dumps(settings), encoding="utf-8")
        api.engine.say("Next.\n</think>\n\n" + "1234567 " * 4000, "Next.\n</think>\n\nAll done.", step=512)
        output = run(tmp_path, "qwen", "--prompt", TASK)
        if not own_limit:
            output = run(tmp_path, "qwen", "--continue", "--prompt", "Go on.")
    first, second = (generation.request for generation in api.engine.generations)  # None extracts memories.
    print([(len(request.prompt), request.max_tokens) for request in (first, second)])
    assert "All done." in output and first.max_tokens < 32_000
    if own_limit:
        assert len(second.prompt) + second.max_tokens == 81_920
    else:
        assert first.max_tokens == 81_920 // 4 and len(second.prompt) > len(first.prompt) + first.max_tokens
