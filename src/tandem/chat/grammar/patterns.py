"""Converts JSON Schema's patterns to Lark terminals, and refuses regexes that repeat too much.

A pattern matches anywhere in a string, but a terminal must match the whole string. So each end of a pattern that has no
anchor gets a wildcard, and the anchors are removed: `^a|b` becomes `a.*|.*b.*`.
"""

import re

from llguidance import regex_to_lark

ANY_TEXT = "(?s:.*)"
MAX_REPEATS = 250_000
"""llguidance needs a lexer state for each character that a regex requires, and fails at this many states."""

_TOKENS = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]?|\((?:\?(?::|<?[=!]|P?<\w+>))?|.", re.DOTALL)
_COUNT_OR_TOKEN = re.compile(r"\\[xuUpP]\{\w*\}|\{\s*(\d{1,18})[\s\d,]{0,40}\}|" + _TOKENS.pattern, re.DOTALL)
_UNSUPPORTED = re.compile(r"\\[1-9bBk]|\(\?<?[=!]")
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z", r"\Z")


def check_repeats(regex: str) -> None:
    """Raise ValueError if the regex's counted repeats multiply to more than MAX_REPEATS, as in `(a{1000}){1000}`.

    Only lower bounds count, because a repeat that may end early costs nothing until the model writes it.
    """
    largest = [1]  # For each open group, the largest product of counts inside the group.
    last = 1  # The product of counts in the latest item, which a count after that item multiplies.
    for found in _COUNT_OR_TOKEN.finditer(regex):
        if found[1]:
            last *= max(int(found[1]), 1)
        elif found[0] == ")" and len(largest) > 1:
            last = largest.pop()
        else:
            last = 1
            if found[0].startswith("("):
                largest.append(1)
        largest[-1] = max(largest[-1], last)
        if last > MAX_REPEATS:
            raise ValueError(f"a regex requires over {MAX_REPEATS:,} repeats. Lower its repeat counts")


def whole_string_regex(pattern: str) -> str | None:
    """Return a regex that matches the whole of every string in which `pattern` is found.

    Returns None if the pattern has look-around, a back-reference, a word boundary or an anchor in the middle. Raises
    ValueError if the pattern repeats too much.
    """
    check_repeats(pattern)
    tokens = _TOKENS.findall(pattern)
    if any(map(_UNSUPPORTED.fullmatch, tokens)):
        return None
    regex = _unanchored(tokens, ANY_TEXT, ANY_TEXT)
    return regex and regex_to_lark(regex, "dw")


def _unanchored(tokens: list[str], before: str, after: str) -> str | None:
    """Return the regex without its anchors. `before` and `after` are added at each end that has no anchor."""
    options = []
    for items in _alternatives(tokens):
        option = _unanchored_option(items, before, after)
        if option is None:
            return None
        options.append(option)
    return f"(?:{'|'.join(options)})"


def _unanchored_option(items: list[list[str]], before: str, after: str) -> str | None:
    while items and items[0][0] in _STARTS:
        items, before = items[1:], ""
    while items and items[-1][0] in _ENDS:
        items, after = items[:-1], ""
    regex = ""
    for index, item in enumerate(items):
        is_first, is_last = index == 0, index == len(items) - 1
        prefix = before if is_first else ""
        suffix = after if is_last else ""
        has_start = any(token in _STARTS for token in item)
        has_end = any(token in _ENDS for token in item)
        if not has_start and not has_end:
            regex += prefix + "".join(item) + suffix
            continue
        # An anchor can be removed only from a group that stands at that end of the pattern and is not repeated.
        is_repeated = not is_last and items[index + 1][0] in "*+?{"
        if len(item) == 1 or is_repeated or (has_start and not is_first) or (has_end and not is_last):
            return None
        group = _unanchored(item[1:-1], prefix, suffix)
        if group is None:
            return None
        regex += group
    return regex or before or after


def _alternatives(tokens: list[str]) -> list[list[list[str]]]:
    """Split a regex at its outermost `|`. Each alternative is a list of items: single tokens, or whole groups."""
    alternatives: list[list[list[str]]] = [[]]
    depth = 0
    for token in tokens:
        if depth:
            alternatives[-1][-1].append(token)
        elif token == "|":
            alternatives.append([])
        else:
            alternatives[-1].append([token])
        if token.startswith("("):
            depth += 1
        elif token == ")" and depth > 0:
            depth -= 1
    return alternatives
