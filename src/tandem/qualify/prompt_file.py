"""Reads the file of `--prompts`: JSON lines of chat requests, or plain text with one prompt on each line."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.errors import TandemError
from tandem.files import read_text
from tandem.qualify import prompts

_PROMPT_FIELDS = ("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "chat_template_kwargs")
"""The fields taken from a request. Sampling and length follow the benchmark's flags, as its report states them."""
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]}'
_LOOKS_LIKE_JSON = re.compile(r'\A\s*(\[\s*)?\{|^\{.*"(messages|prompt)"\s*:', re.MULTILINE)
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class PromptFile:
    """The user's own prompts, each as the fields of a chat request."""

    requests: list[dict[str, Any]]

    @property
    def digest(self) -> str:
        """Reports hold this hash in place of the prompts, so that the reports can be shared."""
        return hashlib.sha256(json.dumps(self.requests, sort_keys=True).encode()).hexdigest()[:16]


def read_prompts(path: Path) -> PromptFile:
    text = read_text(path.expanduser())
    if "\0" in text:
        raise TandemError(f"{path} is not a text file. Give --prompts JSON lines or plain text.")
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.search(text):
        requests = [_request(value, place) for value, place in _json_values(text, path)]
    else:
        requests = [{"messages": [prompts.user(line.strip())]} for line in re.split("[\r\n]", text) if line.strip()]
    if not requests:
        raise TandemError(f"{path} holds no prompt. Write one on each line, as plain text or as {_EXAMPLE}.")
    return PromptFile(requests)


def _json_values(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    """Yield each JSON value with its place in the file. A value may span lines, and an array yields its items."""
    decoder, end, line = json.JSONDecoder(parse_constant=str), 0, 1
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", end, found.start())
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise TandemError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Write each request as {_EXAMPLE}."
            ) from None
        except RecursionError:
            raise TandemError(f"{path}, line {line}: the JSON is nested too deeply.") from None
        if isinstance(value, list):
            yield from ((item, f"{path}, line {line}, item {number}") for number, item in enumerate(value, 1))
        else:
            yield value, f"{path}, line {line}"
        line += text.count("\n", found.start(), end)


def _request(value: Any, place: str) -> dict[str, Any]:
    if isinstance(value, dict) and isinstance(value.get("body"), dict):  # A line of OpenAI's batch format.
        value = value["body"]
    fields = value if isinstance(value, dict) else {"prompt": value}
    if "messages" not in fields and isinstance(text := fields.get("prompt"), str) and text.strip():
        fields = fields | {"messages": [prompts.user(text)]}
    messages = fields.get("messages")
    if not (messages and isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages)):
        raise TandemError(f'{place}: a request needs "messages", each with a "role", as in {_EXAMPLE}.')
    request = {name: fields[name] for name in _PROMPT_FIELDS if fields.get(name) is not None}
    try:
        json.dumps(request, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise TandemError(f"{place}: a \\u escape is half of a character. Remove or complete the escape.") from None
    return request
