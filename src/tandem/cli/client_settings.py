"""Each client's settings, in its own format. A key is named by its variable and never written out."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from tandem.cli.shell import tandem_command

KEY = "TANDEM_API_KEY"
_NO_KEY = "none"
"""For clients that refuse to start without a key."""


@dataclass(frozen=True)
class Served:
    root: str
    model: str
    context: int
    vision: bool
    tools: bool
    reasoning: bool
    needs_key: bool
    launch_arguments: list[str]

    @property
    def base(self) -> str:
        return f"{self.root}/v1"

    @property
    def max_output(self) -> int:
        """Clients keep this much of the context free, and compact when the rest is full."""
        return min(32_000, self.context // 4)


@dataclass(frozen=True)
class Settings:
    files: dict[str, str]
    """By where each goes."""
    key_note: str = f"Set {KEY} to the server's key wherever the client runs."
    note: str = ""
    agent: bool = True
    """It sends long instructions, and needs tool calls."""


def _json(value: Any) -> str:
    return json.dumps(value, indent=2)


def _yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, width=10_000)


def _quoted(text: str) -> str:
    """A string of TOML, which has no surrogate escapes."""
    return json.dumps(text, ensure_ascii=False)


def claude_code(served: Served) -> Settings:
    models = ["MODEL", *(f"DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU"))]
    variables = {
        "ANTHROPIC_BASE_URL": served.root,
        **{f"ANTHROPIC_{name}": served.model for name in models},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(served.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(served.max_output),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    settings: dict[str, Any] = {"env": variables}
    if served.needs_key:
        settings["apiKeyHelper"] = f"echo %{KEY}%" if sys.platform == "win32" else f"printenv {KEY}"
    else:
        variables["ANTHROPIC_AUTH_TOKEN"] = _NO_KEY
    return Settings({"~/.claude/settings.json": _json(settings)}, note="Or save it apart: claude --settings FILE")


def codex(served: Served) -> Settings:
    lines = [
        f"model = {_quoted(served.model)}",
        'model_provider = "tandem"',
        f"model_context_window = {served.context}",
        f"model_auto_compact_token_limit = {served.context - served.max_output}",
        'web_search = "disabled"',
        "",
        "[model_providers.tandem]",
        'name = "Tandem"',
        f"base_url = {_quoted(served.base)}",
        'wire_api = "responses"',
        *[f'env_key = "{KEY}"'] * served.needs_key,
    ]
    return Settings({"~/.codex/config.toml": "\n".join(lines)})


def opencode(served: Served) -> Settings:
    model = {
        "name": served.model,
        "limit": {"context": served.context, "output": served.max_output},
        "tool_call": served.tools,
        "reasoning": served.reasoning,
        "attachment": served.vision,
        "modalities": {"input": ["text", *["image"] * served.vision], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Tandem",
        "options": {"baseURL": served.base, "apiKey": f"{{env:{KEY}}}" if served.needs_key else _NO_KEY},
        "models": {served.model: model},
    }
    settings = {"model": f"tandem/{served.model}", "provider": {"tandem": provider}}
    return Settings({"~/.config/opencode/opencode.json": _json(settings)})


def qwen_code(served: Served) -> Settings:
    generation = {"contextWindowSize": served.context, "modalities": {"image": served.vision}}
    provider = {"id": served.model, "baseUrl": served.base, "envKey": KEY, "generationConfig": generation}
    settings = {
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": served.model},
        "modelProviders": {"openai": [provider]},
    }
    return Settings({"~/.qwen/settings.json": _json(settings | ({} if served.needs_key else {"env": {KEY: _NO_KEY}}))})


def cline(served: Served) -> Settings:
    fields = {
        "API Provider": "OpenAI Compatible",
        "Base URL": served.base,
        "API Key": "the server's key" if served.needs_key else _NO_KEY,
        "Model ID": served.model,
        "Supports Images": served.vision,
        "Context Window Size": served.context,
        "Max Output Tokens": served.max_output,
    }
    return Settings({"Cline's settings, under API Configuration": _yaml(fields)}, key_note="")


def aider(served: Served) -> Settings:
    name = f"openai/{served.model}"
    settings = {"model": name, "openai-api-base": served.base}
    metadata = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_tokens": served.max_output,
        "max_input_tokens": served.context - served.max_output,
        "max_output_tokens": served.max_output,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
        "supports_vision": served.vision,
    }
    files = {
        "~/.aider.conf.yml": _yaml(settings | ({} if served.needs_key else {"openai-api-key": _NO_KEY})),
        "~/.aider.model.metadata.json": _json({name: metadata}),
    }
    return Settings(files, "Set AIDER_OPENAI_API_KEY to the server's key wherever aider runs.", agent=False)


def open_webui(served: Served) -> Settings:
    fields = {"URL": served.base, "Key": "the server's key" if served.needs_key else _NO_KEY, "Model ID": served.model}
    vision = "on" if served.vision else "off"
    note = f"The context is {served.context:,} tokens. Turn the model's Vision capability {vision}."
    return Settings({"Admin Settings, Connections, OpenAI API": _yaml(fields)}, "", note, agent=False)


def llama_swap(served: Served) -> Settings:
    # Of a flag given twice, the last counts.
    port = "--rest_port" if served.launch_arguments[:1] == ["ovms"] else "--port"
    model = {
        "cmd": f"{tandem_command(served.launch_arguments)} {port} ${{PORT}}",
        "proxy": "http://127.0.0.1:${PORT}",
        "checkEndpoint": "/health",
        "metadata": {"context_length": served.context, "vision": served.vision},
    }
    settings = {"healthCheckTimeout": 1800, "models": {served.model: model}}
    note = "llama-swap starts its own Tandem with this server's flags, so stop this one first."
    return Settings({"llama-swap's config.yaml": _yaml(settings)}, note=note, agent=False)


CLIENTS: dict[str, Callable[[Served], Settings]] = {
    "claude-code": claude_code,
    "codex": codex,
    "opencode": opencode,
    "qwen-code": qwen_code,
    "cline": cline,
    "aider": aider,
    "open-webui": open_webui,
    "llama-swap": llama_swap,
}
