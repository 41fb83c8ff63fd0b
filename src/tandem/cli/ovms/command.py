"""Runs `tandem ovms`, which turns an OpenVINO Model Server command line into one for `tandem serve`."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from tandem.cli.flags import serve as serve_flags
from tandem.cli.flags.flag import Sets, Unneeded
from tandem.cli.flags.parser import FlagParser, Given
from tandem.cli.flags.values import json_object
from tandem.cli.launch import Launch, launch_parser, parse_launch, read_value, spell, unneeded_notes
from tandem.cli.main import UsageError
from tandem.cli.ovms import flags as ovms_flags
from tandem.cli.ovms.files import (
    GRAPH_NAME,
    SAVED_NAME,
    read_graph,
    read_model_list,
    read_saved,
    write_saved,
)
from tandem.cli.serve import serve
from tandem.cli.shell import tandem_command
from tandem.errors import TandemError, nearest
from tandem.files import read_text

logger = logging.getLogger(__name__)

_OWN_FLAGS = frozenset(flag.name for group in serve_flags.GROUPS.values() for flag in group)
# A model's folder may come from a stranger, so what it holds can tune the engine but never open a port or a file.
_SAVABLE = frozenset(
    [flag.name for flag in (*ovms_flags.GENERATION, *serve_flags.ARITHMETIC, *serve_flags.MEMORY, *serve_flags.DRAFTS)]
    + ["--quantization", "--language-model-only", "--devices", "--layer-partition", "--link"]
    + ["--tensor-parallel-size", "--pipeline-parallel-size"]
)
_GRAPH_FLAGS = {"device": "--target_device", "draft_models_path": "--draft_model_path"}
_GRAPH_UNNEEDED = {"best_of_limit", "cache_eviction_config", "sparse_attention_config", "chat_template_mode"}
_GRAPH_UNNEEDED |= {"max_tokens_limit", "response_parser", "block_size"}


@dataclass(frozen=True)
class _Model:
    """One model that an OVMS command line or config file names."""

    name: str
    location: str
    """A folder, or a hub name when there is no repository folder to keep it in."""
    graph: Path | None = None


def main(argv: list[str]) -> int:
    launch = parse_ovms(argv)
    return serve(launch) if launch else 0


def ovms_parser() -> FlagParser:
    parser = FlagParser("tandem ovms", "Serve from an OVMS launch line.", usage="%(prog)s --model_path DIR [flags]")
    parser.epilog = "Flags of `tandem serve` that OVMS lacks, such as --max-model-len, may be added."
    parser.add_flags("Model", ovms_flags.MODEL)
    parser.add_flags("Server", ovms_flags.SERVER)
    parser.add_flags("Generation", (*ovms_flags.GENERATION, *ovms_flags.DRAFT))
    parser.list_flags("OVMS's flags that are accepted but unnecessary", ovms_flags.UNNEEDED)
    taken = {name.replace("_", "-") for name in parser.flags} | {"--model"}
    parser.add_flags(None, [flag for group in serve_flags.GROUPS.values() for flag in group if flag.name not in taken])
    return parser


def parse_ovms(argv: list[str], environment: Mapping[str, str] = os.environ) -> Launch | None:
    """Return the launch, or None when the line only saves settings."""
    parser = ovms_parser()
    given, _ = parser.parse(argv)
    for name, typed in given.items():
        read_value(parser.flags[name], typed)
    given = _with_plugin_config(given)
    model = _find_model(parser, given, environment)
    _check_draft(given, model)
    if given.get("--configure") or given.get("--pull"):
        _save(given, model)
        return None
    if "--port" in given and "--rest_port" not in given:
        parser.error("--port is OVMS's gRPC port, and Tandem speaks only HTTP: give --rest_port")
    stored, model, notes = _stored(parser, model)
    launch = _translate(parser, stored | given, model, environment)
    if not {"--rest_bind_address", "--host"} & given.keys():
        notes.append("Listening on 127.0.0.1 only. OVMS's default is --rest_bind_address 0.0.0.0")
    return dataclasses.replace(launch, notes=(*notes, *launch.notes))


def _with_plugin_config(given: Given) -> Given:
    try:
        plugin = json_object(given.get("--plugin_config") or "{}")
    except ValueError as error:
        raise UsageError(f"plugin_config {error}.") from None
    honoured = ("MODEL_DISTRIBUTION_POLICY", "KV_CACHE_PRECISION")
    lifted = {f"--{key.lower()}": str(plugin.pop(key)) for key in honoured if key in plugin}
    return lifted | {name: value for name, value in given.items() if plugin or name != "--plugin_config"}


def _find_model(parser: FlagParser, given: Given, environment: Mapping[str, str]) -> _Model:
    if sum(flag in given for flag in ("--model_path", "--config_path", "--source_model")) != 1:
        parser.error("Name the model with one of --model_path, --config_path and --source_model")
    name, graph = given.get("--model_name"), None
    if source := given.get("--source_model"):
        repository = given.get("--model_repository_path") or environment.get("OVMS_MODEL_REPOSITORY_PATH")
        if not repository:
            return _Model(name or source, source)
        folder, name = _pull(source, Path(repository).expanduser()), name or source
    elif config := given.get("--config_path"):
        models = read_model_list(Path(config).expanduser())
        name = name or (next(iter(models)) if len(models) == 1 else None)
        if name not in models:
            listed = ", ".join(models) or "none"
            raise TandemError(f"Tandem serves one model. Pick one of those in {config} with --model_name: {listed}.")
        folder, graph = models[name]
    else:
        folder = Path(given["--model_path"]).expanduser()
    if not os.path.isdir(folder):
        raise TandemError(f"There is no folder {folder}. For a model on the hub, use --source_model.")
    return _Model(name or folder.resolve().name, str(folder.absolute()), graph or folder / GRAPH_NAME)


def _pull(source: str, repository: Path) -> Path:
    folder = repository / source
    if PureWindowsPath(source).anchor or ".." in PureWindowsPath(source).parts:
        raise UsageError(f"--source_model {source!r} is not a name such as Qwen/Qwen3.8-27B-FP8; see --model_path.")
    if not os.path.isdir(folder):
        from huggingface_hub import snapshot_download

        # The folder appears only when it is whole; a second try goes on from what the first one fetched.
        partial = folder.with_name(folder.name + ".partial")
        try:
            snapshot_download(source, local_dir=partial)
            partial.rename(folder)
        except Exception as error:  # the hub's client raises the errors of whichever transport it uses
            raise TandemError(f"Cannot download {source} into {repository}: {error}") from None
    return folder


def _check_draft(given: Given, model: _Model) -> None:
    for flag in ("--draft_model_path", "--draft_source_model"):
        if (draft := given.get(flag)) is None or draft == given.get("--source_model"):
            continue
        folder = Path(model.location).resolve()
        if folder in (Path(draft).expanduser().resolve(), (folder / draft).resolve()):
            continue
        # A graph that was written on another machine names the folder by a path that is gone.
        if os.path.exists(draft) or PureWindowsPath(draft).name != folder.name:
            raise UsageError(
                f"The draft model {draft} is not the model itself. Tandem drafts with the model's own MTP head: "
                "name the model's folder, or leave the draft model out."
            )


def _save(given: Given, model: _Model) -> None:
    if model.graph is None:
        raise UsageError("--pull and --configure need a folder: give --model_repository_path or --model_path.")
    flags = {name: value for name, value in given.items() if name in _SAVABLE}
    path = Path(model.location) / SAVED_NAME
    if path.exists() and not given.get("--overwrite_models") and read_saved(path) != flags:
        raise TandemError(f"{path} already holds other settings. Add --overwrite_models to replace them.")
    write_saved(path, flags)
    command = tandem_command(["ovms", "--model_path", model.location])
    logger.info("Saved the settings in %s. Serve them with: %s", path, command)
    spent = {flag.name for flag in (*ovms_flags.MODEL, *ovms_flags.DRAFT, *ovms_flags.UNNEEDED)}
    if unsaved := [name for name in given if name not in flags and name not in spent]:
        logger.warning("Not saved, so give them on the serving line: %s", ", ".join(unsaved))


def _stored(parser: FlagParser, model: _Model) -> tuple[Given, _Model, list[str]]:
    """Return the flags kept beside the model, the model as its graph places it, and lines for the log."""
    if model.graph is None:
        return {}, model, []
    path, notes = Path(model.location) / SAVED_NAME, []
    fields = read_graph(model.graph) if model.graph.exists() else {}
    weights = model.graph.parent / fields.pop("models_path", model.location)
    if os.path.isdir(weights):
        model = dataclasses.replace(model, location=str(weights.absolute()))
    if path.exists():
        stored = read_saved(path)
        for name, value in stored.items():
            flag = parser.flags.get(name)
            if not flag or name not in _SAVABLE or not isinstance(value, bool if flag.kind == "switch" else str):
                raise TandemError(f"{path} is damaged at {name!r}. Run --configure --overwrite_models again.")
        notes.append(f"Using the settings in {path}" + (f" in place of those in {GRAPH_NAME}" if fields else ""))
    elif fields:
        assert model.graph is not None
        path, stored = model.graph, _graph_flags(fields, notes)
        notes.insert(0, f"Using the settings in {path}")
    else:
        return {}, model, []
    try:
        stored = _with_plugin_config(stored)
        for name, typed in stored.items():
            read_value(parser.flags[name], typed)
        _check_draft(stored, model)
    except UsageError as error:
        raise TandemError(f"{path}: {error} `tandem ovms --configure` saves settings that replace these.") from None
    return stored, model, notes


def _graph_flags(fields: dict[str, str], notes: list[str]) -> Given:
    readable = {flag.name for flag in (*ovms_flags.GENERATION, *ovms_flags.DRAFT, *ovms_flags.UNNEEDED)}
    given, ignored = Given(), []
    for field, value in fields.items():
        name = _GRAPH_FLAGS.get(field, f"--{field}")
        if name in readable:
            given |= {name: value} if value else {}
        elif field in _GRAPH_UNNEEDED or field.startswith("draft_"):
            ignored.append(field)
        else:
            hint = nearest(field, [name[2:] for name in readable])
            raise TandemError(
                f"{GRAPH_NAME} sets {field}, which Tandem cannot honour.{hint} Remove it, or --configure."
            )
    if ignored:
        notes.append(f"Not applied from {GRAPH_NAME}: {', '.join(ignored)} (they tune or limit OVMS's own engine)")
    return given


def _translate(parser: FlagParser, given: Given, model: _Model, environment: Mapping[str, str]) -> Launch:
    line: Given = {"--model": model.location, "--served-model-name": [model.name]}
    values: dict[str, Any] = {}
    unneeded: dict[str, list[str]] = {}
    own = {name: typed for name, typed in given.items() if name in _OWN_FLAGS and name != "--port"}
    for name in [name for name in given if name not in own]:
        values[name] = result = read_value(parser.flags[name], given[name])
        if isinstance(result, Sets):
            line |= result
        elif isinstance(result, Unneeded):
            unneeded.setdefault(result.reason, []).append(name)
    if "--devices" not in own and (targets := values.get("--target_device")):
        line["--devices"] = ",".join(_devices(targets))
    if policy := values.get("--model_distribution_policy"):
        if devices := (line | own).get("--devices"):
            line[policy] = str(devices.count(",") + 1)
        else:
            from tandem.placement.devices import find_cards

            line[policy] = str(len(find_cards()) or 1)

    serve_parser = launch_parser("tandem ovms", "")
    launch = parse_launch(serve_parser, spell(serve_parser, line | own) + _secrets(given, environment), environment)
    notes = [f"The same launch: {tandem_command(launch.server.launch_arguments)}", *unneeded_notes(unneeded)]
    return dataclasses.replace(launch, notes=(*notes, *launch.notes))


def _secrets(given: Given, environment: Mapping[str, str]) -> list[str]:
    keys = list(given.get("--api-key", []))
    if file := given.get("--api_key_file"):
        if not (key := read_text(Path(file).expanduser()).partition("\n")[0].strip()):
            raise TandemError(f"The first line of {file} is empty; it must be the API key.")
        keys.append(key)
    elif environment.get("API_KEY"):
        keys.append(environment["API_KEY"])
    words = [f"--api-key={key}" for key in keys]
    return [*words, f"--hf-token={given['--hf-token']}"] if "--hf-token" in given else words


def _devices(targets: tuple[str, ...]) -> list[str]:
    if targets[0] == "CPU":
        return ["cpu"] * len(targets)
    from tandem.placement.devices import accelerator_kind, find_cards

    if (kind := accelerator_kind()) is None:
        raise TandemError(
            f"--target_device names {targets[0]}, but the installed PyTorch is a CPU build. "
            "Install its XPU build, or use --target_device CPU or HETERO:CPU,CPU."
        )
    numbers = [int(target.partition(".")[2]) for target in targets]
    # OpenVINO calls an integrated GPU GPU.0, and PyTorch does not count it.
    shift = 1 if min(numbers) > 0 and max(numbers) == len(find_cards()) else 0
    return [f"{kind}:{number - shift}" for number in numbers]
