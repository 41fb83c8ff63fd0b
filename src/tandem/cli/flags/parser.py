"""Parses a command line, and takes every spelling of a flag that vLLM takes."""

import argparse
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from tandem.cli.flags.flag import Flag
from tandem.cli.flags.llama_cpp import LLAMA_CPP_ADVICE
from tandem.cli.flags.values import boolean, json_object
from tandem.cli.main import UsageError
from tandem.errors import nearest

Given = dict[str, Any]
"""Values as typed, by each flag's first name: text, a list of texts, or a switch's bool."""


class FlagParser(argparse.ArgumentParser):
    """Takes underscores for dashes, unique prefixes, `--switch=false`, and `--flag.key value` for JSON values."""

    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(prog=prog, description=description, usage=usage, allow_abbrev=False)
        self.flags: dict[str, Flag] = {}
        self._listings: list[str] = []

    def add_flags(self, title: str | None, flags: Iterable[Flag], defaults: dict[str, str] | None = None) -> None:
        """Flags with no title are left out of `--help`."""
        group = self.add_argument_group(title) if title else self
        for flag in flags:
            self.flags[flag.name] = flag
            default = (defaults or {}).get(flag.name)
            text = f"{flag.help}. Default: {default}" if default else flag.help
            options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if flag.kind != "switch":
                options = {"metavar": flag.placeholder.strip("[]."), "nargs": None}
            if flag.kind == "several":
                options |= {"nargs": "+", "action": "extend"}
            if flag.placeholder == "JSON":
                options |= {"action": "append"}
            if flag.kind == "optional":
                options |= {"nargs": "?", "const": "true"}
            shown = text.replace("%", "%%") if title else argparse.SUPPRESS
            group.add_argument(*flag.names, dest=flag.name, default=argparse.SUPPRESS, help=shown, **options)

    def list_flags(self, title: str, flags: Sequence[Flag]) -> None:
        """Add flags that `--help` lists briefly: flags with the same explanation share one entry."""
        self.add_flags(None, flags)
        names_by_help: dict[str, list[str]] = {}
        for flag in flags:
            names_by_help.setdefault(flag.help, []).extend(flag.names)
        lines = [f"{title}:"]
        for text, names in names_by_help.items():
            entry = f"{', '.join(names)}: {text}"
            lines += textwrap.wrap(entry, 78, initial_indent="  ", subsequent_indent=" " * 6, break_on_hyphens=False)
        self._listings.append("\n".join(lines))

    def format_help(self) -> str:
        return "\n\n".join([super().format_help().rstrip(), *self._listings]) + "\n"

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}{'' if message.endswith('?') else '.'} See `{self.prog} --help`.")

    def parse(self, argv: list[str]) -> tuple[Given, argparse.Namespace]:
        """Return the flags of `add_flags` that were given, and a namespace with every other argument."""
        dotted: list[tuple[str, list[str], str]] = []
        options, extra = self.parse_known_args(list(self._respell(argv, dotted)))
        if extra:
            self.error(f"{extra[0]!r} belongs to no flag. A value with spaces needs quotes; a switch takes no value")
        given = {name: vars(options).pop(name) for name in list(vars(options)) if name in self.flags}
        for name in given:
            if self.flags[name].placeholder == "JSON":
                given[name] = _merge_objects(given[name])
        for name, path, text in dotted:
            given[name] = self._with_key(name, given.get(name, "{}"), path, text)
        return given, options

    def resolve(self, typed: str, *, prefixes: bool = True) -> str:
        """Return the flag that `typed` stands for. Raises ValueError with the nearest match."""
        known = {name.replace("_", "-"): name for name in self._option_string_actions}
        wanted = typed.replace("_", "-")
        if wanted in known:
            return known[wanted]
        if "--max-model-len" in known and wanted in LLAMA_CPP_ADVICE:
            raise ValueError(LLAMA_CPP_ADVICE[wanted])
        matches = [known[name] for name in known if prefixes and wanted.startswith("--") and name.startswith(wanted)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise ValueError(f"{typed} could be any of {', '.join(sorted(matches))}")
        raise ValueError(f"{typed} is not a known flag.{nearest(typed, list(known.values()))}")

    def flag_named(self, name: str) -> Flag | None:
        return self.flags.get(self._option_string_actions[name].dest)

    def _respell(self, argv: list[str], dotted: list[tuple[str, list[str], str]]) -> Iterator[str]:
        words = iter(argv)
        for text in words:
            if text == "--":
                yield from (text, *words)
            elif attached := re.fullmatch(r"(-tp|-pp|-O)([0-9]+)", text):
                yield f"{self._resolve_or_exit(attached[1])}={attached[2]}"
            elif match := re.fullmatch(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(?:=(.*))?", text, re.DOTALL):
                name, keys, value = self._resolve_or_exit(match[1]), match[2], match[3]
                flag = self.flag_named(name)
                if keys:
                    if flag is None or flag.placeholder != "JSON":
                        self.error(f"{name} does not take JSON, so it has no key {keys[1:]}")
                    if value is None and (value := next(words, None)) is None:
                        self.error(f"{name}{keys} needs a value")
                    dotted.append((flag.name, keys[1:].split("."), value))
                elif value is None:
                    yield name
                elif flag and flag.kind == "switch":
                    yield self._switch(flag, name, value)
                else:
                    yield f"{name}={value}"
            elif re.match(r"[\u2010-\u2015]+-?[a-z]", text):
                self.error(f"{text.partition('=')[0]} starts with a typographic dash; type two hyphens")
            else:
                yield text

    def _resolve_or_exit(self, typed: str) -> str:
        try:
            return self.resolve(typed)
        except ValueError as error:
            self.error(str(error))

    def _switch(self, flag: Flag, name: str, value: str) -> str:
        try:
            return flag.name if boolean(value) == (name in flag.names) else f"--no-{flag.name[2:]}"
        except ValueError as error:
            self.error(f"{name} {value!r} {error}")

    def _with_key(self, name: str, document: str, path: list[str], text: str) -> str:
        try:
            root = node = json_object(document)
        except ValueError as error:
            self.error(f"{name} {document!r} {error}")
        for key in path[:-1]:
            node = node.setdefault(key, {})
            if not isinstance(node, dict):
                self.error(f"{name} gives {key} both a value and keys")
        try:
            node[path[-1]] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            node[path[-1]] = text
        return json.dumps(root)


def _merge_objects(texts: list[str]) -> str:
    """Merge the values of a JSON flag that is given several times. Of two values for one key, the later counts."""
    if len(texts) == 1:
        return texts[0]
    merged: dict[str, Any] = {}
    for text in texts:
        try:
            merged |= json_object(text)
        except ValueError:
            return texts[-1]  # Some of these flags also take a plain value, such as `-O 3`.
    return json.dumps(merged)
