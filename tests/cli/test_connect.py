import json
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import yaml

from tandem.cli.client_settings import CLIENTS
from tandem.cli.flags.llama_cpp import LLAMA_CPP_ADVICE
from tandem.cli.launch import launch_parser, parse_launch
from tandem.cli.main import UsageError, main
from tests.support.models.tokenizer import CHAT_TEMPLATE, make_tokenizer, write_tokenizer
from tests.support.scripted import scripted_server

NAME = 'my "model": é😀 #1'
LAUNCH = ("serve", "my model", "--port", "1", "--host", "0.0.0.0", "--chat-template", "t.jinja", "--disk-cache", "~/c")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connect")
    write_tokenizer(folder)
    settings = {"served_model_names": (NAME, "second"), "api_keys": ("sesame",), "chat_template": CHAT_TEMPLATE}
    with scripted_server(folder, 131_072, launch_arguments=LAUNCH, **settings) as api:
        yield api


@pytest.fixture
def printed(server, capsys, monkeypatch):
    def connect(client, *flags):
        assert main(["connect", client, server.url, *flags]) == 0
        out, err = capsys.readouterr()
        assert "sesame" not in out + err
        return out

    monkeypatch.setenv("TANDEM_API_KEY", "sesame")
    return connect


def test_each_clients_settings_parse_and_hold_the_servers_name_context_and_abilities(printed, server):
    base = f"{server.url}/v1"
    claude = json.loads(printed("Claude Code"))["env"]
    assert (claude["ANTHROPIC_BASE_URL"], claude["ANTHROPIC_MODEL"]) == (server.url, NAME)
    assert claude["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "131072"

    codex = tomllib.loads(printed("codex"))
    assert (codex["model"], codex["model_context_window"], codex["model_reasoning_summary"]) == (NAME, 131_072, "auto")
    assert {"base_url": base, "env_key": "TANDEM_API_KEY"}.items() <= codex["model_providers"]["tandem"].items()

    model = json.loads(printed("opencode"))["provider"]["tandem"]["models"][NAME]
    assert (model["limit"]["context"], model["modalities"]["input"]) == (131_072, ["text", "image"])
    assert model["tool_call"] and model["reasoning"]

    settings = json.loads(printed("qwen", "--model", "second"))
    [qwen] = settings["modelProviders"]["openai"]
    assert qwen["generationConfig"]["samplingParams"] == {"max_tokens": 32_000}
    assert settings["memory"] == {"enableManagedAutoMemory": False}
    assert (qwen["id"], qwen["baseUrl"], qwen["generationConfig"]["contextWindowSize"]) == ("second", base, 131_072)

    _, conf, metadata = re.split(r"(?m)^# ~/.*\n", printed("aider"))
    limits = json.loads(metadata)[yaml.safe_load(conf)["model"]]
    assert limits["max_input_tokens"] + limits["max_output_tokens"] == 131_072

    [chat] = yaml.safe_load(printed("continue"))["models"]
    assert (chat["model"], chat["apiBase"], chat["apiKey"]) == (NAME, base, "${{ secrets.TANDEM_API_KEY }}")
    assert chat["capabilities"] == ["tool_use", "image_input"]

    assert yaml.safe_load(printed("cline"))["Context Window Size"] == 131_072
    assert yaml.safe_load(printed("open-webui"))["URL"] == base


@pytest.mark.skipif(sys.platform == "win32", reason="splits the command as a POSIX shell does")
def test_llama_swap_starts_the_same_server_from_any_folder_with_nothing_on_the_path(printed, tmp_path, monkeypatch):
    (tmp_path / "my model").mkdir()
    (tmp_path / "t.jinja").touch()
    monkeypatch.chdir(tmp_path)
    model = yaml.safe_load(printed("llama-swap"))["models"][NAME]
    words = shlex.split(model["cmd"].replace("${PORT}", "5800"))
    assert (words.count("--port"), model["aliases"]) == (1, ["second"])
    program, flags = words[: words.index("serve")], words[words.index("serve") + 1 :]
    launch = parse_launch(launch_parser("tandem serve", ""), flags)
    assert (launch.engine.model, launch.server.served_model_names) == (str(tmp_path / "my model"), ("my model",))
    assert (launch.server.host, launch.server.port) == ("127.0.0.1", 5800)
    assert launch.server.chat_template == str(tmp_path / "t.jinja") and "~/c" in flags
    monkeypatch.setenv("PATH", "")
    assert subprocess.check_output([*program, "--version"], text=True).startswith("tandem ")


@pytest.mark.parametrize(
    ("pools", "agents", "context"),
    [
        ([316_352], 2, 131_072),
        ([316_352], 3, 105_408),
        ([200_000, 160_000], 2, 131_072),
        ([200_000, 160_000], 3, 80_000),
    ],
)
def test_agents_share_the_pool(printed, server, monkeypatch, pools, agents, context):
    monkeypatch.setattr(server.engine, "pools", pools)
    codex = tomllib.loads(printed("codex", "--agents", str(agents)))
    assert codex["model_context_window"] == context > codex["model_auto_compact_token_limit"]


def test_a_pool_that_two_agents_would_overfill_is_named(server, monkeypatch, capsys):
    for pool, named in [(262_144, False), (262_080, True)]:
        monkeypatch.setattr(server.engine, "pools", [pool])
        assert main(["connect", "codex", server.url, "--api-key", "sesame"]) == 0
        assert ("--agents N" in capsys.readouterr().err) == named


def test_presets_and_autocomplete_go_where_a_client_has_a_place_for_them(tmp_path, capsys):
    def printed(client):
        assert main(["connect", client, api.url]) == 0
        return capsys.readouterr().out

    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    presets = (("deep", {"temperature": 1.0}), ("quick", {"reasoning_effort": "none"}))
    names = ["mini", "deep", "quick"]
    with scripted_server(tmp_path, chat_template=CHAT_TEMPLATE, model_presets=presets) as api:
        claude = json.loads(printed("claude-code"))["env"]
        assert (claude["ANTHROPIC_MODEL"], claude["ANTHROPIC_DEFAULT_HAIKU_MODEL"]) == ("mini", "quick")
        qwen = json.loads(printed("qwen-code"))
        assert ([model["id"] for model in qwen["modelProviders"]["openai"]], qwen["fastModel"]) == (names, "quick")
        opencode = json.loads(printed("opencode"))
        assert (list(opencode["provider"]["tandem"]["models"]), opencode["small_model"]) == (names, "tandem/quick")
        assert "weak-model: openai/quick" in printed("aider")
        *chats, autocomplete = yaml.safe_load(printed("continue"))["models"]
        assert ([chat["model"] for chat in chats], autocomplete["roles"]) == (names, ["autocomplete"])
        api.engine.say("1")
        reply = api.ok(f"{autocomplete['apiBase']}/completions", model=autocomplete["model"], prompt="a = ", suffix=";")
        assert reply["choices"][0]["text"] == "1"


def test_what_is_wrong_is_named(server, capsys, monkeypatch):
    for name in ("TANDEM_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for arguments, code, cause in [
        (["opencod"], 2, "Did you mean opencode?"),
        (["codex", "--agents", "0"], 2, "at least 1"),
        (["codex", server.url, "--api-key", "sesame", "--agents", "99999"], 1, "Lower --agents"),
        (["codex", server.url], 1, "set TANDEM_API_KEY"),
        (["codex", server.url, "--api-key", "sesame", "--model", "third"], 1, "no model 'third'"),
    ]:
        assert main(["connect", *arguments]) == code
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("client", CLIENTS)
def test_an_open_server_needs_no_variable(client, tmp_path, capsys):
    with scripted_server(tmp_path, launch_arguments=LAUNCH) as api:
        assert main(["connect", client, api.url.removeprefix("http://")]) == 0
    out, err = capsys.readouterr()
    assert "mini" in out and "the server's key" not in out + err


def test_llama_cpps_flags_get_their_tandem_spelling():
    parser = launch_parser("tandem serve", "")
    with pytest.raises(UsageError, match=r"-c is a flag of llama\.cpp\. Use --max-model-len"):
        parse_launch(parser, ["model", "-c", "8192"])
    for flag, advice in LLAMA_CPP_ADVICE.items():
        with pytest.raises(UsageError, match=re.escape(advice)):
            parse_launch(parser, ["model", flag, "1"])
        for named in re.findall(r"--[\w-]+", advice.removeprefix(flag)):
            assert parser.resolve(named, prefixes=False) == named
