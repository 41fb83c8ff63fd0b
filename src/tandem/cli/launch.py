"""Turns a command line, its config file and its environment into settings.

A command that takes serve's flags does this:

    parser = launch_parser("tandem doctor", "Check the cards")
    parser.add_argument("--json", action="store_true")
    launch = parse_launch(parser, argv)  # .engine, .server, .options.json
    apply_launch(launch)
"""

import argparse
import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tandem.cli.flags import vllm as vllm_flags
from tandem.cli.flags.config_file import read_config
from tandem.cli.flags.flag import Flag, Sets, Unneeded
from tandem.cli.flags.parser import FlagParser, Given
from tandem.cli.flags.serve import GROUPS
from tandem.cli.flags.values import json_object
from tandem.cli.main import LOG_FORMAT, UsageError
from tandem.settings import EngineSettings, ServerSettings

logger = logging.getLogger(__name__)

_REPLACED = "the command line wins over the config file"


@dataclass(frozen=True)
class ProcessSettings:
    """What concerns only the command's own process."""

    shutdown_timeout: float = 60.0
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    log_level: str = "INFO"
    log_file: str | None = None
    download_dir: str | None = None
    hf_token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Launch:
    """Everything that a launch line, its config file and its environment ask for."""

    engine: EngineSettings
    server: ServerSettings
    process: ProcessSettings
    options: argparse.Namespace
    """The arguments that the command added with `add_argument`."""
    other: dict[str, Any]
    """The values of the flags that it added with `add_flags`, where given."""
    notes: tuple[str, ...]
    """Log lines that name what was given but is unnecessary."""


def shown_defaults() -> dict[str, str]:
    """Return each flag's default as the help shows it, where that is a plain value."""
    kinds = (EngineSettings, ServerSettings, ProcessSettings)
    defaults = {item.name: item.default for kind in kinds for item in dataclasses.fields(kind)}
    shown = {}
    for flag in (flag for group in GROUPS.values() for flag in group):
        value = defaults[flag.setting]
        if isinstance(value, bool):
            shown[flag.name] = "on" if value else ""
        elif isinstance(value, str | int | float):
            shown[flag.name] = str(value).lower().removesuffix(".0")
    return shown


def launch_parser(prog: str, description: str) -> FlagParser:
    parser = FlagParser(prog, description, usage="%(prog)s MODEL [flags]")
    parser.add_argument("model", nargs="?", metavar="MODEL", help="A folder, a GGUF file, or a name on the hub")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of flags; the command line wins over it")
    defaults = shown_defaults()
    for title, flags in GROUPS.items():
        parser.add_flags(title, flags, defaults)
    parser.add_flags("vLLM's flags that are translated", vllm_flags.TRANSLATED)
    parser.list_flags("vLLM's flags that are accepted but unnecessary", vllm_flags.UNNEEDED)
    parser.list_flags("vLLM's flags that are refused, and what to do instead", vllm_flags.REFUSED)
    return parser


def parse_launch(
    parser: FlagParser, argv: list[str], environment: Mapping[str, str] = os.environ, *, needs_model: bool = True
) -> Launch:
    """Read the settings from the command line, the config file and the environment, in that order of priority.

    With no model, the model's name is empty.
    """
    typed, options = parser.parse(argv)
    if options.model is not None and typed.setdefault("--model", options.model) != options.model:
        parser.error(f"Two models are given: {options.model!r} and --model {typed['--model']!r}")
    from_file = read_config(options.config, parser) if options.config is not None else {}
    layers = [_from_environment(environment), from_file, typed]
    given = {name: value for layer in layers for name, value in layer.items()}
    if needs_model and "--model" not in given:
        parser.error(f"No model is given. Put it first: {parser.prog} MODEL [flags]")

    values: dict[str, Any] = {}
    unneeded: dict[str, list[str]] = {}
    kept: Given = {}
    for layer in reversed(layers):
        fresh = {name: value for name, value in layer.items() if given.pop(name, None) is not None}
        filled, sources = _read_layer(parser, fresh, unneeded)
        overridden = {sources[setting] for setting in filled.keys() & values.keys()}
        for setting, source in sources.items():
            if setting in values:
                unneeded.setdefault(_REPLACED, []).append(f"the {setting} of {source}")
            elif source in overridden:  # The flag is not kept, so its other settings are spelt as their own flags.
                kept[_own_flag(setting)] = str(filled[setting])
        kept |= {name: value for name, value in fresh.items() if name not in overridden}
        values = filled | values
    values.setdefault("model", "")
    values["launch_arguments"] = ("serve", *spell(parser, kept))

    for name in _replaced_keys(parser, from_file, typed):
        unneeded.setdefault(_REPLACED, []).append(name)
    for name, reason in _without_effect(values).items():
        unneeded.setdefault(reason, []).append(name)
    notes = unneeded_notes(unneeded)
    if ignored := sorted(name for name in environment.keys() - vllm_flags.ENVIRONMENT if name.startswith("VLLM_")):
        notes.append(f"Unnecessary here: {', '.join(ignored)} (they tune vLLM's own code)")
    engine, server, process = (_take(kind, values) for kind in (EngineSettings, ServerSettings, ProcessSettings))
    launch = Launch(engine, server, process, options, values, tuple(notes))
    _check_together(launch)
    return launch


def apply_launch(launch: Launch) -> None:
    """Set up the log and the hub variables. Call it before importing `huggingface_hub`, which reads them once."""
    process, root = launch.process, logging.getLogger("tandem")
    root.setLevel(process.log_level)
    if process.log_file:
        try:
            handler = logging.FileHandler(process.log_file, encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write the log to {process.log_file}: {error.strerror}.") from None
        handler.setFormatter(LOG_FORMAT)
        root.addHandler(handler)
    if process.download_dir:
        os.environ["HF_HUB_CACHE"] = process.download_dir
    if process.hf_token:
        os.environ["HF_TOKEN"] = process.hf_token
    for note in launch.notes:
        logger.info("%s", note)


def read_value(flag: Flag, typed: Any) -> Any:
    """Convert a flag's typed value. Raises UsageError, which never quotes a secret."""
    parts = []
    for text in typed if flag.kind == "several" else [typed]:
        try:
            parts.append(flag.read(text))
        except ValueError as error:
            shown = "" if flag.secret or flag.kind == "switch" else f" {text[:200]!r}"
            ending = "" if str(error).endswith("?") else "."
            raise UsageError(f"{flag.name}{shown} {error}{ending}") from None
    if flag.kind != "several" or (parts and isinstance(parts[0], Unneeded)):
        return parts[0]
    return tuple(item for part in parts for item in (part if isinstance(part, tuple) else [part]))


def unneeded_notes(names_by_reason: dict[str, list[str]]) -> list[str]:
    return [f"Unnecessary here: {', '.join(names)} ({reason})" for reason, names in names_by_reason.items()]


def spell(parser: FlagParser, given: Given) -> list[str]:
    """Return a command line that gives the same flags, without the secret ones."""
    words = []
    for name, typed in sorted(given.items(), key=lambda item: item[0] != "--model"):
        flag = parser.flags[name]
        if flag.secret or typed == []:
            continue
        if flag.kind == "switch":
            words.append(name if typed else f"--no-{name[2:]}")
        elif flag.kind == "several":
            words += [name, *typed]
        elif typed.startswith("-"):
            words.append(f"{name}={typed}")
        else:
            words += [typed] if name == "--model" else [name, typed]
    return words


def _from_environment(environment: Mapping[str, str]) -> Given:
    given: Given = {}
    for variable, (name, read) in vllm_flags.ENVIRONMENT.items():
        if text := environment.get(variable):
            try:
                given.setdefault(name, read(text))
            except ValueError as error:
                raise UsageError(f"{variable}={text!r} {error}.") from None
    return given


def _read_layer(parser: FlagParser, given: Given, unneeded: dict[str, list[str]]) -> tuple[Sets, dict[str, str]]:
    """Return the settings that one source fills, and the flag that filled each."""
    values, sources = Sets(), dict[str, str]()
    # Translated flags come first, so that a JSON value of Tandem's own flag is merged over theirs.
    for name in sorted(given, key=lambda name: parser.flags[name] not in vllm_flags.TRANSLATED):
        flag = parser.flags[name]
        result = read_value(flag, given[name])
        if isinstance(result, Unneeded):
            unneeded.setdefault(result.reason, []).append(f"--no-{name[2:]}" if given[name] is False else name)
            continue
        sets = result if isinstance(result, Sets) else Sets({flag.setting: result})
        for key, reason in sets.unneeded_keys.items():
            unneeded.setdefault(reason, []).append(f"{name}.{key}")
        for setting, value in sets.items():
            if isinstance(value, dict):
                value = values.get(setting, {}) | value
            elif values.get(setting, value) != value:
                raise UsageError(f"{sources[setting]} and {name} disagree; keep one of them.")
            values[setting], sources[setting] = value, name
    return values, sources


def _replaced_keys(parser: FlagParser, from_file: Given, typed: Given) -> list[str]:
    """Return the keys of the file's JSON values that are lost, because the command line gives the same flag."""
    lost = []
    for name in sorted(from_file.keys() & typed.keys()):
        if parser.flags[name].placeholder == "JSON":
            with contextlib.suppress(ValueError):  # Some of these flags also take a plain value.
                keys = json_object(from_file[name]).keys() - json_object(typed[name]).keys()
                lost += [f"{name}.{key}" for key in sorted(keys)]
    return lost


def _without_effect(values: dict[str, Any]) -> dict[str, str]:
    """Return the given flags that the other settings leave without effect, each with the reason."""
    draft_model = values.get("draft_model")
    cases = [
        (["revision"], os.path.isdir(os.path.expanduser(values["model"])), "the model is a local folder"),
        (["draft_revision"], draft_model and os.path.isdir(draft_model), "the draft model is a local folder"),
        (["draft_revision", "draft_quantization"], not draft_model, "there is no --draft-model"),
        (["draft_model"], values.get("num_speculative_tokens") == 0, "--num-speculative-tokens is 0"),
        (["disk_cache_gb"], not values.get("disk_cache"), "there is no --disk-cache"),
        (["master_addr", "master_port"], values.get("nnodes", 1) == 1, "there is one machine"),
        (["max_images", "max_image_pixels"], values.get("language_model_only"), "the vision tower is left out"),
        (["host_cache_gb", "prefix_snapshots"], values.get("enable_prefix_caching") is False, "prefix caching is off"),
    ]
    return {
        _own_flag(setting): reason
        for settings, applies, reason in cases
        for setting in settings
        if applies and values.get(setting)
    }


def _own_flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _take(kind: type, values: dict[str, Any]) -> Any:
    return kind(**{item.name: values.pop(item.name) for item in dataclasses.fields(kind) if item.name in values})


def _check_together(launch: Launch) -> None:
    engine = launch.engine
    if engine.node_rank >= engine.nnodes:
        raise UsageError(f"--node-rank {engine.node_rank} needs --nnodes {engine.node_rank + 1} or more.")
    if engine.kv_cache_tokens is not None and engine.kv_cache_gb is not None:
        raise UsageError("--kv-cache-tokens and --kv-cache-gb both size the KV pool; keep one of them.")
    if engine.disk_cache and not engine.enable_prefix_caching:
        raise UsageError("--disk-cache is a tier of the prefix cache; leave out --no-enable-prefix-caching.")
    if engine.disk_cache and engine.nnodes > 1:
        raise UsageError("--disk-cache works on one machine; leave it out with --nnodes.")
    if launch.process.ssl_keyfile and not launch.process.ssl_certfile:
        raise UsageError("--ssl-keyfile needs --ssl-certfile.")
    if launch.server.protect_metrics and not launch.server.api_keys:
        raise UsageError("--protect-metrics needs --api-key.")
