"""Runs templates in a Jinja sandbox, where they can compare, search and split escaped text as if it were plain.

To keep a user's text from becoming a control token, the `<` of `</think>` in a message is replaced by a stand-in
character. A template that looks for `</think>` must still find it. So each string operation runs on the original text,
and its result is then cut from the escaped text at the same positions. The stand-in stays in the output.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import soft_str

from tandem.chat.escaping import ControlTokenEscaper

_QUERIES = {"count", "endswith", "find", "index", "rfind", "rindex", "startswith"}
_COMPARING_TESTS = ("in", "eq", "equalto", "==", "ne", "!=")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if ensure_ascii:  # Undo the JSON escapes of the stand-in characters, which must reach the tokenizer.
        text = re.sub(r"\\\\|\\u(2e0[0-9a-f])", lambda found: chr(int(found[1], 16)) if found[1] else found[0], text)
    return text


class TemplateSandbox(ImmutableSandboxedEnvironment):
    """The Jinja environment for chat templates, with string operations that see through the escaping."""

    def __init__(self, escaper: ControlTokenEscaper) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self._escaper = escaper
        self.filters |= {
            "tojson": _to_json,
            "as_written": self._as_written,
            "replace": lambda text, old, new, count=-1: self._replace(soft_str(text), str(old), str(new), count),
            "trim": lambda text, chars=None: self._call_method(soft_str(text), "strip", chars),
        }
        self.tests |= {name: self._comparing(self.tests[name]) for name in _COMPARING_TESTS}

    def load(self, source: str) -> Template:
        """Compile a template, with the `as_written` filter on both sides of every comparison."""
        tree = self.parse(source)
        for comparison in list(tree.find_all(nodes.Compare)):
            operands: list[Any] = [comparison, *comparison.ops]
            for operand in operands:
                operand.expr = nodes.Filter(operand.expr, "as_written", [], [], None, None, lineno=comparison.lineno)
        return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Run a call that a template makes. Calls of string methods go to `_call_method`."""
        text = getattr(function, "__self__", None)
        if not isinstance(text, str):
            return super().call(context, function, *args, **kwargs)
        named = {name: value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")}
        return self._call_method(text, function.__name__, *args, **named)

    def _as_written(self, value: Any) -> Any:
        """Return `value` as the user wrote it, with every index unchanged. The result must never be rendered."""
        if isinstance(value, str):
            return self._escaper.restore_openers(value)
        if type(value) in (list, tuple):
            return type(value)(map(self._as_written, value))
        return value

    def _comparing(self, test: Any) -> Callable[[Any, Any], bool]:
        return lambda left, right: test(self._as_written(left), self._as_written(right))

    def _call_method(self, text: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a string method as if `text` were not escaped. Any text in the result is still escaped."""

        def on_written(method: str) -> Any:
            return getattr(self._as_written(text), method)(*self._as_written(args), **kwargs)

        separator = args[0] if args else kwargs.get("sep")
        if name in _QUERIES:
            return on_written(name)
        if name == "replace":
            return self._replace(text, *args, **kwargs)
        if separator is None:
            return getattr(text, name)(*args, **kwargs)
        if name in ("split", "rsplit"):
            return _cut_like(text, on_written(name), len(separator))
        if name in ("partition", "rpartition"):
            return tuple(_cut_like(text, on_written(name), 0))
        if name in ("lstrip", "removeprefix"):
            return text[len(text) - len(on_written(name)) :]
        if name in ("rstrip", "removesuffix"):
            return text[: len(on_written(name))]
        if name == "strip":
            return text[len(text) - len(on_written("lstrip")) : len(on_written("rstrip"))]
        return getattr(text, name)(*args, **kwargs)

    def _replace(self, text: str, old: str, new: str, count: int | None = -1) -> str:
        count = -1 if count is None else count
        return new.join(self._call_method(text, "split", old, count)) if old else text.replace(old, new, count)


def _cut_like(text: str, pieces: list[str], gap: int) -> list[str]:
    """Cut `text` into parts of the same lengths as `pieces`, skipping `gap` characters between parts."""
    cut, start = [], 0
    for piece in pieces:
        cut.append(text[start : start + len(piece)])
        start += len(piece) + gap
    return cut
