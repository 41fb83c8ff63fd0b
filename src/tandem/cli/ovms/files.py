"""Reads an OVMS set-up's graph.pbtxt and config.json, and reads and writes Tandem's saved flags."""

import json
import re
from pathlib import Path
from typing import Any

from tandem.errors import TandemError
from tandem.files import read_text, write_atomically

SAVED_NAME = "tandem-ovms.json"
SAVED_VERSION = 1
GRAPH_NAME = "graph.pbtxt"

_TOKEN = re.compile(r"""\#[^\n]*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[{}\[\]:]|[^\s{}\[\]:,;"'#]+|["']""")


def read_graph(path: Path) -> dict[str, str]:
    """Return the fields of the graph's LLMCalculatorOptions, as text. A nested message gives an empty value."""
    tokens = [token for token in _TOKEN.findall(read_text(path)) if not token.startswith("#")]
    starts = [at for at, token in enumerate(tokens) if re.search(r"\bLLMCalculatorOptions(\.ext)?$", token)]
    if len(starts) != 1 or "{" not in tokens[starts[0] :]:
        raise TandemError(f"{path} must hold one LLMCalculatorOptions block: only text generation is served.")
    rest = (token for token in tokens[tokens.index("{", starts[0]) + 1 :] if token != ":")
    fields: dict[str, str] = {}
    for name in rest:
        if name == "}":
            return fields
        value = next(rest, "}")
        if not name.isidentifier() or name in fields or value in ("}", '"', "'"):
            raise TandemError(f"{path} is broken near {name!r}: a field is cut off, repeated or badly quoted.")
        depth = int(value == "{")
        fields[name] = "" if depth else _unquote(value)
        while depth:
            depth += {"{": 1, "}": -1}.get(next(rest, "}"), 0)
    raise TandemError(f"{path} ends inside its LLMCalculatorOptions block.")


def _unquote(token: str) -> str:
    # Other backslashes stay, since Windows paths are often written with single ones.
    return re.sub(r"""\\([\\"'])""", r"\1", token[1:-1]) if token[0] in "\"'" else token


def read_model_list(path: Path) -> dict[str, tuple[Path, Path]]:
    """Return the folder and the graph of each model in a config.json, by the model's name."""
    document = _read_json(path)
    models = {}
    try:
        entries = [entry["config"] for entry in document.get("model_config_list", [])]
        for entry in entries + document.get("mediapipe_config_list", []):
            folder = path.parent / entry.get("base_path", entry["name"])
            models[str(entry["name"])] = folder, folder / entry.get("graph_path", GRAPH_NAME)
    except (KeyError, TypeError, AttributeError):
        raise TandemError(f"{path} is not an OVMS config: each model needs a name and a base_path.") from None
    return models


def read_saved(path: Path) -> dict[str, Any]:
    document = _read_json(path)
    version, flags = document.get("version"), document.get("flags")
    if isinstance(version, int) and version > SAVED_VERSION:
        raise TandemError(
            f"{path} has version {version}, and this Tandem reads up to {SAVED_VERSION}. "
            "Upgrade Tandem, or run --configure --overwrite_models again."
        )
    if version != SAVED_VERSION or not isinstance(flags, dict):
        raise TandemError(f"{path} is damaged. Run --configure --overwrite_models again.")
    return flags


def write_saved(path: Path, flags: dict[str, Any]) -> None:
    try:
        write_atomically(path, json.dumps({"version": SAVED_VERSION, "flags": flags}, indent=2) + "\n")
    except OSError as error:
        raise TandemError(f"Cannot write {path}: {error.strerror}. Give the flags on the serving line.") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise TandemError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise TandemError(f"{path} does not hold a JSON object.")
    return document
