"""Reads `--config FILE.yaml`, whose keys are flags. Values are read as typed, so `1.10` and `no` stay as they are."""

import json
from pathlib import Path
from typing import Any

import yaml

from tandem.cli.flags.flag import Flag
from tandem.cli.flags.parser import FlagParser, Given
from tandem.cli.flags.values import boolean
from tandem.cli.main import UsageError

_MAX_BYTES = 1 << 20


def read_config(path: str, parser: FlagParser) -> Given:
    root = _compose(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold lines of the form `flag-name: value`.")
    given: Given = {}
    seen: dict[str, int] = {}
    for key, node in root.value:
        line = key.start_mark.line + 1
        try:
            name = parser.resolve("--" + str(key.value).strip().lstrip("-"), prefixes=False)
            if (flag := parser.flag_named(name)) is None:
                raise ValueError(f"{name} belongs on the command line")
            if flag.name in seen:
                raise ValueError(f"{flag.name} is already set on line {seen[flag.name]}; keep one of them")
            seen[flag.name] = line
            if node.tag.endswith(":null") and node.value == "~" and flag.placeholder == "DIR":
                raise ValueError(f"a bare ~ is YAML's null; give {name} ~/ for the home folder, or null for none")
            if node.tag.endswith(":null") and node.value:
                continue
            given[flag.name] = _value(flag, name, node)
        except ValueError as error:
            raise UsageError(f"{path}, line {line}: {error}") from None
    return given


def _compose(path: str) -> yaml.Node | None:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise UsageError(f"{path} is over 1 MB, which is too large for a file of flags.")
        return yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path} is not YAML text; save it as UTF-8.") from None


def _value(flag: Flag, name: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        if flag.placeholder == "NAME=JSON...":
            return [f"{_text(name, key)}={_json(name, value)}" for key, value in node.value]
        if flag.placeholder != "JSON":
            raise ValueError(f"{name} takes a plain value, not nested keys; check the indentation")
        return _json(name, node)
    if isinstance(node, yaml.SequenceNode):
        if flag.kind != "several" and flag.placeholder != "LIST":
            raise ValueError(f"{name} takes one value, not a list")
        texts = [_text(name, item) for item in node.value]
        return texts if flag.kind == "several" else ",".join(texts)
    text = _text(name, node)
    if flag.kind == "switch":
        try:
            return boolean(text) == (name in flag.names)
        except ValueError as error:
            raise ValueError(f"{name} {text!r} {error}") from None
    return [text] if flag.kind == "several" else text


def _text(name: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.value:
        raise ValueError(f"{name} needs a plain value")
    if node.style is None and node.start_mark.line != node.end_mark.line:
        raise ValueError(f"the value of {name} runs on into the next line; check the indentation")
    if node.style is None and node.value[0] in "\u201c\u201d\u2018\u2019":
        raise ValueError(f"the value of {name} is in typographic quotes; use straight ones")
    return node.value


def _json(name: str, node: yaml.Node) -> str:
    """Write a YAML node as JSON. A limit on the number of nodes stops aliases that refer to themselves or multiply."""
    budget = iter(range(10_000))

    def convert(item: yaml.Node) -> Any:
        if next(budget, None) is None:
            raise RecursionError
        if isinstance(item, yaml.SequenceNode):
            return [convert(part) for part in item.value]
        if isinstance(item, yaml.MappingNode):
            for key, value in item.value:
                if value.tag.endswith(":null") and not value.value:
                    raise ValueError(f"{name} has no value for {key.value!r}; write `key: value`, with the space")
            result = {_text(name, key): convert(value) for key, value in item.value}
            if len(result) < len(item.value):
                raise ValueError(f"{name} has the same key twice")
            return result
        if isinstance(item, yaml.ScalarNode) and item.style is not None:
            return item.value
        if item.tag.endswith(":bool"):
            return boolean(item.value)
        if item.tag.endswith(":null"):
            return None
        try:
            return json.loads(item.value)  # YAML 1.1 would take 1e6 for text
        except ValueError:
            return float(item.value) if item.tag.endswith(":float") else _text(name, item)

    try:
        return json.dumps(convert(node))
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None
