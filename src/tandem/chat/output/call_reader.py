"""Reads one tool call while it arrives. The result does not depend on how the text is split.

The call is in one of the two forms that Qwen's templates write:

    <tool_call>                   <tool_call>
    <function=NAME>               {"name": "NAME", "arguments": {"KEY": VALUE}}
    <parameter=KEY>               </tool_call>
    VALUE
    </parameter>
    </function>
    </tool_call>

A call in exactly that form is streamed. At the first thing that has more than one meaning, such as a `</function>` in
a value, the reader waits for the end of the output and then decides with all the text in view.

A call that a grammar constrained is read strictly, and never waits: a value ends exactly where the grammar ended it.
"""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from tandem.chat.conversation import Tool
from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.grammar.vocabulary import INNER_OPENING, VALUE_END
from tandem.chat.output import tags
from tandem.chat.output.arguments import JsonArguments, UnreadableCall, XmlArguments, decode_object, encode_members
from tandem.chat.output.events import OutputEvent
from tandem.chat.output.value_end import OpenValue, ValueEnd, ValueEndSearch, closes_call

Status = Literal["reading", "waiting", "whole", "failed"]
"""A reader that is "waiting" must be given the rest of the text at once, when the output has ended."""

_WRAPPED_FUNCTION = [("<tool_call>", "<function="), ("<tool_call>", "<function name=")]
_PARAMETER = [("<parameter=",), ("<parameter name=",)]
_CALL_END = ("</parameter>", "</function>", "</tool_call>")
_ARGUMENT_FIELDS = ("arguments", "parameters")
_JSON_ARGUMENTS = [("", ",", f'"{field}"', ":", "{") for field in _ARGUMENT_FIELDS]
_PLAIN_KEY = re.compile(r"[^\s<>\"']{1,256}")
_TAG_NAME = re.compile(r"</?([\w:.-]{0,64})")
_SPACE = re.compile(r"\s*")
_PARAMETER_LINE = re.compile(rf"\n(?:(?P<opening>{INNER_OPENING})|</parameter>)(?=\n)")
_MAX_PARAMETER_LINE = 256
_MAX_FRAME = len("\r\n\r\n")


class Opening(NamedTuple):
    """The start of a call. `end` is the index after the opening tags, or `tags.NO` or `tags.UNDECIDED`."""

    end: int
    name: str = ""
    """The tool's name. Empty for a JSON call, whose name comes later."""
    is_bare: bool = False
    """The call starts at `<function=`, without `<tool_call>`."""


def match_opening(text: str, start: int, tools: Mapping[str, Tool], final: bool) -> Opening:
    """Match the opening of a call at `start`. Without `<tool_call>`, only the name of a known tool opens a call."""
    if text[start + 1 : start + 2] not in ("t", "f", ""):
        return Opening(tags.NO)
    end, name = tags.match_name(text, start, _WRAPPED_FUNCTION, ">", final)
    if end != tags.NO:
        return Opening(end, name)
    end = tags.match(text, start, ("<tool_call>", "{", '"'), final)
    if end != tags.NO:
        return Opening(text.index("{", start) if end >= 0 else end)
    end, name = tags.match_name(text, start, [("<function=",)], ">", final)
    if end >= 0 and name not in tools:
        return Opening(tags.NO)
    return Opening(end, name, is_bare=True)


class CallReader:
    """Reads the text after a call's opening, and appends the call's events to `events`.

    The `call` event comes only with the first argument or the call's end. So a call that fails before that point, as
    a mere mention of the tags does, has no events and can still become text.

    `schemas` is given under a grammar. A constrained or a tentative call is whole as soon as `</tool_call>` is read.
    For any other call the reader first looks at what follows that tag, because the tag may be part of a value.
    """

    def __init__(
        self, name: str, tools: Mapping[str, Tool], schemas: Mapping[str, ToolSchema] | None, is_tentative: bool
    ) -> None:
        self.status: Status = "reading"
        self.events: list[OutputEvent] = []
        self.has_started = False
        self._name = name
        self._is_strict = schemas is not None
        self._is_tentative = is_tentative
        self._ends_at_tag = is_tentative or self._is_strict
        self._xml = XmlArguments(tools[name].parameters if name in tools else None, (schemas or {}).get(name))
        self._json: JsonArguments | None = None
        odd_keys = [key for key in self._xml.properties if not _PLAIN_KEY.fullmatch(key)]
        self._odd_keys = sorted(odd_keys, key=len, reverse=True)
        self._value: OpenValue | None = None
        self._frame_left = 0
        """The characters of the line break after the value's opening tag that are still to be skipped."""
        self._inner_parameters = 0
        self._closing_tags: set[str] = set()
        self._final = self._complete = False
        self._step: Callable[[str, int], int] = self._read_between_values if name else self._read_json_head
        """The method that reads the next text. It takes the text and an index, and returns the index reached."""

    def read(self, text: str, final: bool = False, complete: bool = False) -> int:
        """Read as much of `text` as can be decided, and return that length. The rest must be passed again.

        `final`: no more text will come. `complete`: the model ended the output itself.
        """
        self._final, self._complete, self.status = final, complete, "reading"
        at = 0
        try:
            while self.status == "reading":
                step, before = self._step, at
                at = step(text, at)
                if self._step is step and (at == before or (at == len(text) and not final)):
                    break
        except UnreadableCall:
            self.status = "failed"
        if final and self.status == "reading":
            self._emit(self._xml.abandon())
            self.status = "failed"
        return at

    def read_plain(self, text: str) -> str | None:
        """Read `text` if it can only be the middle of a value, and return the JSON that it adds. Else return None.

        Most tokens of a call are such text, and this is much quicker than `read`.
        """
        if self._json:
            return self._json.read_plain(text)
        if self._value is None or self._frame_left or "<" in text or "\n" in text or "\r" in text:
            return None
        return self._xml.write(text)

    def is_in_value(self, unread: str) -> bool:
        """Tell whether the output would end inside a value if it ended after the `unread` text."""
        if self._json:
            return self._json.in_string
        if self._value and self.status == "waiting":
            return ValueEndSearch(unread, 0, self._value, complete=True).run() is None
        return self._value is not None and "<" not in unread

    def _emit(self, arguments: str) -> None:
        if arguments:
            self.events.append(OutputEvent("arguments", arguments))

    def _start(self) -> None:
        if not self.has_started:
            self.has_started = True
            self.events += (OutputEvent("call", self._name), OutputEvent("arguments", "{"))

    def _must_wait(self) -> bool:
        """Start waiting for the end of the output, unless the output has ended."""
        if not self._final:
            self.status = "waiting"
        return not self._final

    # XML parameters

    def _read_between_values(self, text: str, at: int) -> int:
        at = _skip_space(text, at)
        if at == len(text):
            return at
        if text[at] == "{" and not self.has_started:
            return self._read_json_body(text, at)
        end, key = self._match_parameter(text, at)
        is_element = end == tags.NO
        if is_element:
            end, key = tags.match_name(text, at, [("<",)], ">", self._final)
        if end == tags.UNDECIDED:
            return at
        if is_element and key.startswith("/"):
            if not closes_call(key[1:]):
                return end  # a stray closing tag
            self._step = self._read_closing_tags
            return at
        if end == tags.NO or (is_element and key not in self._xml.properties):
            raise UnreadableCall
        if text[end : end + 2] in ("", "\r") and not self._final:
            return at  # the line break after the tag is not known yet
        self._open_value(key, text[end : end + 2], is_element)
        return end

    def _match_parameter(self, text: str, at: int) -> tuple[int, str]:
        """Match a parameter's opening tag. A name that the tool declares may hold any character."""
        for key in self._odd_keys:
            if (end := tags.match(text, at, (f"<parameter={key}>",), self._final)) != tags.NO:
                return end, key
        if self._is_strict and text.startswith("<parameter=", at):
            close = text.find(">\n", at)
            return (close + 1, text[at + len("<parameter=") : close]) if close >= 0 else (tags.UNDECIDED, "")
        return tags.match_name(text, at, _PARAMETER, ">", self._final)

    def _open_value(self, key: str, following: str, is_element: bool) -> None:
        newline = next((each for each in ("\n", "\r\n") if following.startswith(each)), "")
        unused_keys = self._xml.properties.keys() - self._xml.raw_values.keys() - {key}
        self._value = OpenValue(key, newline, is_element, unused_keys, needs_own_end=self._is_tentative)
        self._frame_left = len(newline)
        self._start()
        self._xml.open(key)
        self._step = self._read_strict_value if self._is_strict else self._read_value

    def _write_value(self, text: str) -> None:
        if self._frame_left:
            skipped = min(self._frame_left, len(text))
            self._frame_left -= skipped
            text = text[skipped:]
        if text and (encoded := self._xml.write(text)):
            self.events.append(OutputEvent("arguments", encoded))

    def _close_value(self, last_text: str) -> None:
        self._write_value(last_text)
        self._value = None
        self._emit(self._xml.close())
        self._step = self._read_between_values

    def _read_strict_value(self, text: str, at: int) -> int:
        """Read a value up to the VALUE_END that the grammar's matcher took for its end."""
        last_newline = text.rfind("\n", at)
        if last_newline < 0:
            self._write_value(text[at:])
            return len(text)
        for line in _PARAMETER_LINE.finditer(text, at):
            if line["opening"]:
                self._inner_parameters += 1
            elif self._inner_parameters:
                self._inner_parameters -= 1
            else:
                self._close_value(text[at : line.start()])
                return line.start() + len(VALUE_END)
        last_line = text[last_newline + 1 :]
        may_be_tag = "</parameter>".startswith(last_line) or "<parameter".startswith(last_line[: len("<parameter")])
        end = last_newline if may_be_tag and len(last_line) < _MAX_PARAMETER_LINE and not self._final else len(text)
        self._write_value(text[at:end])
        return end

    def _read_value(self, text: str, at: int) -> int:
        """Stream a value up to the first tag that a call could have, and then test whether the value ends there."""
        value = self._value
        assert value is not None
        tag, is_undecided = text.find("<", at), False
        while tag >= 0 and (found := _TAG_NAME.match(text, tag)):
            is_undecided = found.end() == len(text) and not self._final
            if is_undecided or value.may_close(found[1]) or closes_call(found[1]):
                break
            tag = text.find("<", tag + 1)

        # Line breaks before a tag may only frame the tag, so they are held back.
        plain = text[at:] if tag < 0 else text[at:tag]
        if plain.endswith(("\n", "\r")) and (tag >= 0 or not self._final):
            plain = plain[: max(len(plain.rstrip("\r\n")), len(plain) - _MAX_FRAME)]
        self._write_value(plain)
        at += len(plain)
        if tag < 0 or is_undecided:
            return at

        usual_end = self._match_usual_end(text, tag, is_framed=text.endswith("\n", at, tag) or not value.newline)
        if usual_end == tags.UNDECIDED or (usual_end == tags.NO and self._must_wait()):
            return at
        end: ValueEnd | None = ValueEnd(tag, tag + len("</parameter>"))
        if usual_end == tags.NO:
            end = ValueEndSearch(text, at, value, self._complete).run()
        if end is None:
            self._write_value(text[at:])
            return len(text)
        newline = value.newline or "\n"
        last_text = text[at : end.end].removesuffix(newline)
        self._close_value(last_text if end.has_closing_tag else last_text.removesuffix(newline))
        return end.resume

    def _match_usual_end(self, text: str, tag: int, is_framed: bool) -> int:
        """Match what follows a value in the template's form: the next parameter, or the call's end and another call."""
        if not is_framed:
            return tags.NO
        call_end = _CALL_END if self._ends_at_tag else (*_CALL_END, "<tool_call>")
        return tags.match_any(text, tag, [("</parameter>", "<parameter="), call_end], self._final)

    # JSON arguments

    def _read_json_head(self, text: str, at: int) -> int:
        """Read a JSON call up to its arguments. A call whose name does not come first is read whole."""
        end, self._name = tags.match_name(text, at, [("{", '"name"', ":", '"')], '"', self._final)
        if end >= 0:
            end = tags.match_any(text, end, _JSON_ARGUMENTS, self._final)
        if end >= 0:
            self._start()
            self._json = JsonArguments()
            self._step = self._read_json_arguments
            return end
        if end == tags.UNDECIDED or self._must_wait():
            return at

        call, end = decode_object(text, at)
        name = call.get("name")
        given = [call[field] for field in _ARGUMENT_FIELDS if call.get(field)]
        unknown_fields = call.keys() - {"name", "id", "type", *_ARGUMENT_FIELDS}
        if not isinstance(name, str) or not name.isprintable() or not name or unknown_fields or len(given) > 1:
            raise UnreadableCall
        self._name = name
        self._take_arguments(given[0] if given else {})
        self._closing_tags.add("}")
        return end

    def _read_json_arguments(self, text: str, at: int) -> int:
        assert self._json is not None
        at, written = self._json.read(text, at)
        self._emit(written)
        if self._json.is_closed:
            self._json.check()
            self._step = self._read_closing_tags
        elif at < len(text):
            raise UnreadableCall  # a tag came before the object's end
        return at

    def _read_json_body(self, text: str, at: int) -> int:
        """Read a JSON object that stands in an XML call in the place of the parameters."""
        if self._must_wait():
            return at
        body, end = decode_object(text, at)
        is_wrapped = "arguments" in body and "arguments" not in self._xml.properties
        if is_wrapped and body.keys() <= {"name", "arguments"} and body.get("name", self._name) == self._name:
            self._take_arguments(body["arguments"])
        else:
            self._take_arguments(body)
        return end

    def _take_arguments(self, arguments: object) -> None:
        """Write arguments that were decoded whole. Models also give them as a string that holds the JSON."""
        if isinstance(arguments, str):
            encoded = arguments.strip()
            arguments, end = decode_object(encoded, 0)
            if end < len(encoded):
                raise UnreadableCall
        if not isinstance(arguments, dict):
            raise UnreadableCall
        members = encode_members(arguments)
        self._start()
        self._emit(members)
        self._step = self._read_closing_tags

    # The end of the call

    def _read_closing_tags(self, text: str, at: int) -> int:
        """Read the closing tags after the arguments. Stray closing tags among them are dropped."""
        seen = self._closing_tags
        end, name = tags.match_name(text, at, [("", "</")], ">", self._final)
        if end == tags.NO and self._json and "tool_call" not in seen:
            end, name = tags.match(text, at, ("", "}"), self._final), "}"
        if end >= 0 and "tool_call" in seen and name != "parameter" and not closes_call(name):
            end = tags.NO  # the tag belongs to the prose after the call
        if end >= 0:
            seen.add("function" if name != "tool_call" and closes_call(name) else name)
            if name == "tool_call" and self._ends_at_tag:
                self._finish()
            return end
        if end == tags.UNDECIDED:
            return at
        if "tool_call" in seen:
            self._finish()
            return at

        # The call lacks `</tool_call>`, so what follows must show that the call is over.
        following = tags.match_any(text, at, [("", "<tool_call>"), ("", "<function=")], self._final)
        parameter = tags.match(text, at, ("", "<parameter="), self._final)
        if tags.UNDECIDED in (following, parameter):
            return at
        at_end = self._final and _skip_space(text, at) == len(text)
        if at_end:
            is_over = self._complete and bool(seen & {"function", "}"})
        else:
            is_over = parameter == tags.NO and ("function" in seen or ("}" in seen and following >= 0))
        if not is_over:
            raise UnreadableCall
        self._finish()
        return at

    def _finish(self) -> None:
        self._start()
        self.events += (OutputEvent("arguments", self._xml.finish() + "}"), OutputEvent("call_end"))
        self.status = "whole"


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
