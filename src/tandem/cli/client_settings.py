"""Writes each client's settings in its own format. A key is named by its variable and never written out."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from tandem.cli.swap_command import swap_command

KEY = "TANDEM_API_KEY"
_NO_KEY = "none"
"""For clients that refuse to start without a key."""
_AUTOCOMPLETE_TOKENS = 128
_AUTOCOMPLETE_WAIT_MS = 2000
"""How long Continue lets a suggestion grow. Its default is meant for models of a few billion parameters."""


@dataclass(frozen=True)
class Served:
    """What a client must know about the running server."""

    root: str
    model: str
    context: int
    """The tokens that one conversation may use. It is less than the server's limit if agents share the KV pool."""
    vision: bool
    tools: bool
    reasoning: bool
    needs_key: bool
    fills_in: bool
    """Whether the vocabulary has the tokens that autocomplete needs."""
    names: list[str]
    """Every name that the server answers to."""
    presets: dict[str, bool]
    """The names from --model-preset, each with whether the model thinks under that name."""
    launch_arguments: list[str]

    @property
    def offered(self) -> list[str]:
        """Return the names for a client's list of models: the chosen name, and then the presets."""
        return list(dict.fromkeys([self.model, *self.presets]))

    @property
    def quick_model(self) -> str:
        """Return the name for titles and summaries. Their token limit is small, and thinking would use all of it."""
        return next((name for name, thinks in self.presets.items() if not thinks), self.model)

    @property
    def base(self) -> str:
        return f"{self.root}/v1"

    @property
    def max_output(self) -> int:
        """Clients keep this much of the context free, and compact when the rest is full."""
        return min(32_000, self.context // 4)


@dataclass(frozen=True)
class Settings:
    """One client's settings, and the notes to print with them."""

    files: dict[str, str]
    """Each file's text, by the place where the file goes."""
    key_note: str = f"Set {KEY} to the server's key wherever the client runs."
    note: str = ""
    agent: bool = True
    """Whether the client sends long instructions, and needs tool calls."""


def _json(value: Any) -> str:
    return json.dumps(value, indent=2)


def _yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, width=10_000)


def _quoted(text: str) -> str:
    """Write the text as a TOML string.

    TOML has no surrogate escapes, so other characters than ASCII stay as they are.
    """
    return json.dumps(text, ensure_ascii=False)


def claude_code(served: Served) -> Settings:
    models = ["MODEL", "DEFAULT_OPUS_MODEL", "DEFAULT_SONNET_MODEL"]
    variables = {
        "ANTHROPIC_BASE_URL": served.root,
        **{f"ANTHROPIC_{name}": served.model for name in models},
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": served.quick_model,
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
        'model_reasoning_summary = "auto"',  # Codex shows thinking only if it arrives as a summary.
        'web_search = "disabled"',
        "",
        "[model_providers.tandem]",
        'name = "Tandem"',
        f"base_url = {_quoted(served.base)}",
        'wire_api = "responses"',
    ]
    if served.needs_key:
        lines.append(f'env_key = "{KEY}"')
    note = f"`codex --model NAME` picks a preset: {', '.join(served.presets)}." if served.presets else ""
    return Settings({"~/.codex/config.toml": "\n".join(lines)}, note=note)


def opencode(served: Served) -> Settings:
    model = {
        "limit": {"context": served.context, "output": served.max_output},
        "tool_call": served.tools,
        "reasoning": served.reasoning,
        "attachment": served.vision,
        "modalities": {"input": ["text", "image"] if served.vision else ["text"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Tandem",
        "options": {"baseURL": served.base, "apiKey": f"{{env:{KEY}}}" if served.needs_key else _NO_KEY},
        "models": {name: {"name": name} | model for name in served.offered},
    }
    settings = {
        "model": f"tandem/{served.model}",
        "small_model": f"tandem/{served.quick_model}",
        "provider": {"tandem": provider},
    }
    return Settings({"~/.config/opencode/opencode.json": _json(settings)})


def qwen_code(served: Served) -> Settings:
    generation = {
        "contextWindowSize": served.context,
        "modalities": {"image": served.vision},
        # Without this limit, Qwen Code cuts an answer at 8,000 tokens and then asks for all of it again.
        "samplingParams": {"max_tokens": served.max_output},
    }
    provider = {"baseUrl": served.base, "envKey": KEY, "generationConfig": generation}
    settings: dict[str, Any] = {
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": served.model},
        "modelProviders": {"openai": [{"id": name} | provider for name in served.offered]},
        # Extracting memories sends the history again under another system prompt, which is a full prefill each turn.
        "memory": {"enableManagedAutoMemory": False},
    }
    if served.quick_model != served.model:
        settings["fastModel"] = served.quick_model
    if not served.needs_key:
        settings["env"] = {KEY: _NO_KEY}
    return Settings({"~/.qwen/settings.json": _json(settings)})


def continue_dev(served: Served) -> Settings:
    def entry(title: str, provider: str, model: str, roles: list[str], max_tokens: int) -> dict[str, Any]:
        return {
            "name": title,
            "provider": provider,
            "model": model,
            "apiBase": served.base,
            "apiKey": f"${{{{ secrets.{KEY} }}}}" if served.needs_key else _NO_KEY,
            "roles": roles,
            "defaultCompletionOptions": {"contextLength": served.context, "maxTokens": max_tokens},
        }

    abilities = {"tool_use": served.tools, "image_input": served.vision}
    models = []
    for name in served.offered:
        chat = entry(name, "openai", name, ["chat", "edit", "apply"], served.max_output)
        models.append(chat | {"capabilities": [ability for ability, present in abilities.items() if present]})
    if served.fills_in:
        # Continue's llamastack provider sends `suffix` to /v1/completions. Its openai provider does not.
        autocomplete = entry("Tandem autocomplete", "llamastack", served.model, ["autocomplete"], _AUTOCOMPLETE_TOKENS)
        models.append(autocomplete | {"autocompleteOptions": {"modelTimeout": _AUTOCOMPLETE_WAIT_MS}})
    settings = {"name": "Tandem", "version": "1.0.0", "schema": "v1", "models": models}
    return Settings(
        {"~/.continue/config.yaml": _yaml(settings)},
        key_note=f"Put the line {KEY}=KEY, with the server's key, in ~/.continue/.env.",
        note="" if served.fills_in else "Autocomplete is left out, because this vocabulary has no fill-in tokens.",
    )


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
    settings = {"model": name, "weak-model": f"openai/{served.quick_model}", "openai-api-base": served.base}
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
        "~/.aider.model.metadata.json": _json({f"openai/{each}": metadata for each in served.offered}),
    }
    return Settings(files, "Set AIDER_OPENAI_API_KEY to the server's key wherever aider runs.", agent=False)


def open_webui(served: Served) -> Settings:
    fields = {"URL": served.base, "Key": "the server's key" if served.needs_key else _NO_KEY, "Model ID": served.model}
    vision = "on" if served.vision else "off"
    note = f"The context is {served.context:,} tokens. Turn the model's Vision capability {vision}."
    return Settings({"Admin Settings, Connections, OpenAI API": _yaml(fields)}, "", note, agent=False)


def llama_swap(served: Served) -> Settings:
    model = {
        "cmd": swap_command(served.launch_arguments),
        "proxy": "http://127.0.0.1:${PORT}",
        "checkEndpoint": "/health",
        "aliases": [name for name in served.names if name != served.model],
        "metadata": {"context_length": served.context, "vision": served.vision},
    }
    settings = {"healthCheckTimeout": 1800, "models": {served.model: model}}
    note = (
        "llama-swap starts its own Tandem with this server's flags, so stop this one first. The command has this "
        "machine's paths: run `connect` on the server's machine, in the folder where the server was started."
    )
    key_note = f"Set {KEY} where llama-swap runs. Without it, the server that llama-swap starts asks for no key."
    return Settings({"llama-swap's config.yaml": _yaml(settings)}, key_note=key_note, note=note, agent=False)


CLIENTS: dict[str, Callable[[Served], Settings]] = {
    "claude-code": claude_code,
    "codex": codex,
    "opencode": opencode,
    "qwen-code": qwen_code,
    "continue": continue_dev,
    "cline": cline,
    "aider": aider,
    "open-webui": open_webui,
    "llama-swap": llama_swap,
}
