"""Matching tags against text that is still arriving."""

from collections.abc import Sequence

NO = -1
UNDECIDED = -2
"""More text is needed. Every pattern is bounded in length, so no text is held back for long."""
END_OF_OUTPUT = ""
MAX_GAP = 16
MAX_NAME = 256


def match(text: str, start: int, literals: Sequence[str], final: bool) -> int:
    """The index after `literals`, with a little white space allowed before each but the first; or NO or UNDECIDED."""
    at = start
    for index, literal in enumerate(literals):
        if index:
            gap = text[at : at + MAX_GAP]
            at += len(gap) - len(gap.lstrip())
        if literal == END_OF_OUTPUT:
            return NO if at < len(text) else at if final else UNDECIDED
        if not text.startswith(literal, at):
            cut_short = len(text) - at < len(literal) and literal.startswith(text[at:])
            return UNDECIDED if cut_short and not final else NO
        at += len(literal)
    return at


def match_any(text: str, start: int, patterns: Sequence[Sequence[str]], final: bool) -> int:
    """The first pattern that is not ruled out decides."""
    for literals in patterns:
        if (end := match(text, start, literals, final)) != NO:
            return end
    return NO


def match_name(text: str, start: int, literals: Sequence[str], closer: str, final: bool) -> tuple[int, str]:
    """`literals`, then a name on the same line, then the character `closer`."""
    at = match(text, start, literals, final)
    if at < 0:
        return at, ""
    name, closed, _ = text[at : at + MAX_NAME + 1].partition(closer)
    if "\n" in name or "<" in name or len(name) > MAX_NAME:
        return NO, ""
    if not closed:
        return NO if final else UNDECIDED, ""
    return (at + len(name) + 1, name.strip()) if name.strip() else (NO, "")
