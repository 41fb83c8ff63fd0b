"""JSON Schema's patterns, which match anywhere in a string, as Lark terminals, which match all of it."""

import re

from llguidance import regex_to_lark

ANY_TEXT = "(?s:.*)"

_TOKENS = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]?|\((?:\?(?::|<?[=!]|P?<\w+>))?|.", re.DOTALL)
_UNSUPPORTED = re.compile(r"\\[1-9bBk]|\(\?<?[=!]")
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z", r"\Z")


def whole_string_regex(pattern: str) -> str | None:
    """None for look-around, back-references, word boundaries, and anchors in the middle."""
    tokens = _TOKENS.findall(pattern)
    if any(map(_UNSUPPORTED.fullmatch, tokens)):
        return None
    regex = _unanchored(tokens, ANY_TEXT, ANY_TEXT)
    return regex and regex_to_lark(regex, "dw")


def _unanchored(tokens: list[str], before: str, after: str) -> str | None:
    options = []
    for items in _alternatives(tokens):
        start, end = before, after
        while items and items[0][0] in _STARTS:
            items, start = items[1:], ""
        while items and items[-1][0] in _ENDS:
            items, end = items[:-1], ""
        pieces: list[str | None] = []
        for index, item in enumerate(items):
            first, last = index == 0, index == len(items) - 1
            if not {*item} & {*_STARTS, *_ENDS}:
                pieces.append(start * first + "".join(item) + end * last)
            elif len(item) > 1 and (first or not {*item} & {*_STARTS}) and (last or not {*item} & {*_ENDS}):
                repeated = not last and items[index + 1][0] in "*+?{"
                pieces.append(None if repeated else _unanchored(item[1:-1], start * first, end * last))
            else:
                return None
        if None in pieces:
            return None
        options.append("".join(map(str, pieces)) or start or end)
    return f"(?:{'|'.join(options)})"


def _alternatives(tokens: list[str]) -> list[list[list[str]]]:
    """Each is a list of items, and an item is one token or a group with its brackets."""
    alternatives: list[list[list[str]]] = [[]]
    depth = 0
    for token in tokens:
        if depth:
            alternatives[-1][-1].append(token)
        elif token == "|":
            alternatives.append([])
        else:
            alternatives[-1].append([token])
        depth += token.startswith("(") - (token == ")" and depth > 0)
    return alternatives
