import json
import re
import shlex
import sys
import tomllib

import pytest
import yaml

from tandem.cli.client_settings import CLIENTS
from tandem.cli.flags.llama_cpp import LLAMA_CPP_ADVICE
from tandem.cli.launch import launch_parser, parse_launch
from tandem.cli.main import UsageError, main
from tests.support.models.tokenizer import CHAT_TEMPLATE, write_tokenizer
from tests.support.scripted import scripted_server

NAME = 'my "model": é😀 #1'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connect")
    write_tokenizer(folder)
    settings = {"served_model_names": (NAME, "second"), "api_keys": ("sesame",), "chat_template": CHAT_TEMPLATE}
    with scripted_server(folder, 131_072, launch_arguments=("serve", "my model", "--port", "1"), **settings) as api:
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
    assert (codex["model"], codex["model_context_window"]) == (NAME, 131_072)
    assert {"base_url": base, "env_key": "TANDEM_API_KEY"}.items() <= codex["model_providers"]["tandem"].items()

    model = json.loads(printed("opencode"))["provider"]["tandem"]["models"][NAME]
    assert (model["limit"]["context"], model["modalities"]["input"]) == (131_072, ["text", "image"])
    assert model["tool_call"] and model["reasoning"]

    [qwen] = json.loads(printed("qwen", "--model", "second"))["modelProviders"]["openai"]
    assert (qwen["id"], qwen["baseUrl"], qwen["generationConfig"]["contextWindowSize"]) == ("second", base, 131_072)

    _, conf, metadata = re.split(r"(?m)^# ~/.*\n", printed("aider"))
    limits = json.loads(metadata)[yaml.safe_load(conf)["model"]]
    assert limits["max_input_tokens"] + limits["max_output_tokens"] == 131_072

    assert yaml.safe_load(printed("cline"))["Context Window Size"] == 131_072
    assert yaml.safe_load(printed("open-webui"))["URL"] == base


@pytest.mark.skipif(sys.platform == "win32", reason="splits the command as a POSIX shell does")
def test_llama_swap_starts_the_same_server_on_its_own_port(printed):
    command = yaml.safe_load(printed("llama-swap"))["models"][NAME]["cmd"].replace("${PORT}", "5800")
    launch = parse_launch(launch_parser("tandem serve", ""), shlex.split(command)[2:])
    assert (launch.engine.model, launch.server.port) == ("my model", 5800)


def test_what_is_wrong_is_named(server, capsys, monkeypatch):
    for name in ("TANDEM_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for arguments, code, cause in [
        (["opencod"], 2, "Did you mean opencode?"),
        (["codex", server.url], 1, "set TANDEM_API_KEY"),
        (["codex", server.url, "--api-key", "sesame", "--model", "third"], 1, "no model 'third'"),
    ]:
        assert main(["connect", *arguments]) == code
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("client", CLIENTS)
def test_an_open_server_needs_no_variable(client, tmp_path, capsys):
    with scripted_server(tmp_path) as api:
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
