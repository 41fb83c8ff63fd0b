"""Finds the end of a value that holds tags like a call's own, or whose call is not in the template's exact form.

XML calls do not escape their values, so `</parameter>` may end the value or belong to it. The search runs when the
output has ended, and so can use all the text that follows. Three rules decide:

1. A closing tag belongs to the value if the value opened that tag.
2. Any other closing tag ends the value only if another parameter or the end of the call follows.
3. If prose follows the end of the call, or that end lacks a tag, the search goes on. A second end, which nothing
   opened, shows that the first end was part of the value.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from tandem.chat.output.tags import bare_name

_TAG = re.compile(r"<(?P<slash>/?)(?P<name>[\w:.-]{1,64})(?P<rest>[= ][^<>\n]{0,256})?>")
_CLOSING_TAG = re.compile(r"\s{0,64}</(?P<name>[\w:.-]{1,64})>")
_NEXT_PARAMETER = re.compile(r"\s*<(?:parameter(?:=| name=)(?P<key>[^>\n]{1,256})|(?P<element>[\w:.-]+))>")
_NEXT_CALL = re.compile(r"\s*(?:<tool_call>|<function=)")
_ONLY_SPACE = re.compile(r"\s*\Z")
_MAX_CLOSING_TAGS = 12
_MAX_TAGS_AFTER_CALL = 64
"""Rule 3 looks no further than this many tags, so that reading many calls takes linear time."""


def closes_function(name: str) -> bool:
    """Tell whether the closing tag with this name is `</function>` or one of the misspellings that models write."""
    return name in ("function", "invoke") or name.startswith("function_")


def closes_call(name: str) -> bool:
    return name == "tool_call" or closes_function(name)


@dataclass(frozen=True)
class OpenValue:
    """What is known of a value from its opening tag and from the call around it."""

    key: str
    newline: str
    """The line break after the opening tag, or an empty string if the value starts on the tag's line."""
    is_element: bool
    """The value was opened as `<KEY>`, not as `<parameter=KEY>`."""
    unused_keys: Collection[str]
    """The tool's parameters that the call has not given yet."""
    needs_own_end: bool
    """The call may be an unfinished example, so the value must not end at the closing tags of a later call."""

    def may_close(self, name: str) -> bool:
        """Tell whether a closing tag with this name can stand for the value's `</parameter>`."""
        return name in ("parameter", "param", self.key) and not closes_call(name)


class ValueEnd(NamedTuple):
    """The index where a value's text ends, and the index where the rest of the call starts."""

    end: int
    resume: int

    @property
    def has_closing_tag(self) -> bool:
        return self.resume > self.end


class ValueEndSearch:
    """One search for the end of `value`, from `start` in `text`. `complete`: the model ended the output itself."""

    def __init__(self, text: str, start: int, value: OpenValue, complete: bool) -> None:
        self._text = text
        self._start = start
        self._value = value
        self._complete = complete
        self._open_blocks: defaultdict[str, list[int]] = defaultdict(list)
        """By name, the positions of the value's open tags that start or end a line."""
        self._open_inline: Counter[str] = Counter()
        """By name, the open tags in the middle of this line. They are often only mentioned, so they expire with it."""
        self._possible_end: ValueEnd | None = None
        """The end that holds unless rule 3 finds a later one."""
        self._before_next_key: ValueEnd | None = None
        """The end that holds if the call turns out to be one `</parameter>` short."""
        self._has_stray_closing_tag = False

    def run(self) -> ValueEnd | None:
        """Return the value's end, or None if the value is cut short or its end is uncertain."""
        text, previous_end, tags_after_call = self._text, self._start, 0
        after_inner_value = False
        for tag in _TAG.finditer(text, self._start):
            name = tag["name"]
            if not closes_call(name) and not self._value.may_close(name):
                continue
            if self._possible_end:
                tags_after_call += 1
                if tags_after_call > _MAX_TAGS_AFTER_CALL:
                    break
            if text.find("\n", previous_end, tag.start()) >= 0:
                self._open_inline.clear()
            previous_end = tag.end()
            if not tag["slash"]:
                self._open(tag)
                continue
            is_own = self._is_open(name)
            # After a possible end, only rule 3 applies. A later call's doubled `</parameter>` is no second end.
            if self._possible_end is None or (name == "parameter" and not is_own and not after_inner_value):
                is_decided, end = self._try_end(tag, is_own)
                if is_decided:
                    return end
            self._close(tag)
            after_inner_value = is_own and name == "parameter" and self._is_open("function")
        return self._possible_end

    def _starts_line(self, tag: re.Match[str]) -> bool:
        return tag.start() > self._start and self._text[tag.start() - 1] == "\n"

    def _is_framed(self, tag: re.Match[str]) -> bool:
        """Tell whether a closing tag is laid out like the value's opening tag: on its own line, or inline."""
        return self._starts_line(tag) or not self._value.newline

    def _is_open(self, name: str) -> bool:
        return bool(self._open_inline[name] or self._open_blocks[name])

    def _open(self, tag: re.Match[str]) -> None:
        name = tag["name"]
        if not self._starts_line(tag) and not self._text.startswith(("\n", "\r\n"), tag.end()):
            self._open_inline[name] += 1
            return
        self._open_blocks[name].append(tag.start())
        if name == "parameter" and self._starts_line(tag) and self._before_next_key is None:
            written = tag["rest"] or ""
            if written.startswith("=") and bare_name(written[1:]) in self._value.unused_keys:
                self._before_next_key = ValueEnd(tag.start(), tag.start())

    def _close(self, tag: re.Match[str]) -> None:
        name = tag["name"]
        if self._open_inline[name]:
            self._open_inline[name] -= 1
        elif self._open_blocks[name] and (name != "tool_call" or self._starts_line(tag)):
            opened_at = self._open_blocks[name].pop()
            if name != "parameter" and self._before_next_key and self._before_next_key.end > opened_at:
                self._before_next_key = None  # that key was a parameter of a call inside the value

    def _try_end(self, tag: re.Match[str], is_own: bool) -> tuple[bool, ValueEnd | None]:
        """Test whether the value ends at a closing tag. Returns whether the search is over, and its result."""
        name = tag["name"]
        is_value_tag = self._value.may_close(name)
        here = ValueEnd(tag.start(), tag.end() if is_value_tag else tag.start())
        names, after = self._closing_tags(here.resume)
        if "parameter" in names and not self._is_doubled(tag, names, is_own):
            return False, None  # the value's real closing tag comes later in this run of tags

        call_tags = [each for each in names if closes_call(each)]
        if not call_tags:
            return self._try_parameter_end(tag, here, is_own, after)
        if (is_own or not is_value_tag) and all(map(self._is_open, call_tags)):
            return False, None
        return self._try_call_end(tag, here, is_own, call_tags, after)

    def _try_parameter_end(
        self, tag: re.Match[str], here: ValueEnd, is_own: bool, after: int
    ) -> tuple[bool, ValueEnd | None]:
        """Test whether another parameter starts at `after`, and ends the value at `tag`."""
        following = _NEXT_PARAMETER.match(self._text, after)
        is_unused_key = following is not None and self._key_of(following) in self._value.unused_keys
        is_any_key = following is not None and following["key"] is not None and tag["name"] == "parameter"
        if is_own:
            if is_unused_key:
                self._before_next_key = self._before_next_key or here
        elif is_unused_key or (is_any_key and self._is_framed(tag)):
            if not (self._value.needs_own_end and self._open_blocks["tool_call"]):
                return True, here
        elif is_any_key:
            self._before_next_key = self._before_next_key or here
        elif tag["name"] == "parameter" and self._starts_line(tag):
            self._has_stray_closing_tag = True
        return False, None

    def _key_of(self, opening: re.Match[str]) -> str | None:
        if opening["key"] is not None:
            return bare_name(opening["key"])
        return opening["element"] if self._value.is_element else None

    def _try_call_end(
        self, tag: re.Match[str], here: ValueEnd, is_own: bool, call_tags: list[str], after: int
    ) -> tuple[bool, ValueEnd | None]:
        """Test whether the closing tags from `tag` to `after`, which include `call_tags`, end the call."""
        has_outer_tag = "tool_call" in call_tags
        at_end = _ONLY_SPACE.match(self._text, after) is not None
        call_follows = _NEXT_CALL.match(self._text, after) is not None
        is_framed = self._is_framed(tag)
        if not has_outer_tag and not (self._complete or call_follows):
            return False, None
        if not here.has_closing_tag and not is_framed and not (has_outer_tag and len(call_tags) > 1):
            return False, None

        is_one_tag_short = is_own or not here.has_closing_tag
        if self._value.needs_own_end and (is_one_tag_short or self._open_blocks["tool_call"]):
            return False, None
        end = here
        if is_one_tag_short:
            end = self._before_next_key or here
            if self._has_stray_closing_tag and not end.has_closing_tag:
                return True, None  # there is text between the parameters, or the value holds a closing tag
        if call_follows:
            is_plausible = has_outer_tag or not self._is_open("function")
        elif is_own or not has_outer_tag:
            is_plausible = is_framed and here.has_closing_tag and not self._is_open("function")
        else:
            is_plausible = is_framed and (here.has_closing_tag or len(call_tags) > 1)
        # A tentative call needs no rule 3, because prose after that call turns it into text.
        is_certain = (call_follows and not is_one_tag_short) or self._value.needs_own_end
        if at_end or (is_plausible and is_certain):
            return True, end
        if is_plausible:
            self._possible_end = end
            self._before_next_key = None
        return False, None

    def _closing_tags(self, at: int) -> tuple[list[str], int]:
        """Return the names in the run of closing tags at `at`, and the index after the run."""
        names: list[str] = []
        while len(names) < _MAX_CLOSING_TAGS and (tag := _CLOSING_TAG.match(self._text, at)):
            names.append(tag["name"])
            at = tag.end()
        return names, at

    def _is_doubled(self, tag: re.Match[str], names: list[str], is_own: bool) -> bool:
        """Tell whether `tag` is the value's closing tag, and the `</parameter>` tags in `names` only repeat it."""
        if is_own or tag["name"] != "parameter" or not self._is_framed(tag):
            return False
        repeats = names.count("parameter")
        return names[:repeats] == ["parameter"] * repeats
