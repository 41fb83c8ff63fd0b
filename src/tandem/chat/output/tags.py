"""Matches tags against text that is still arriving.

A match returns the index after the tag, NO or UNDECIDED. With `final`, no more text will come, so UNDECIDED becomes NO.
"""

from collections.abc import Sequence

NO = -1
UNDECIDED = -2
"""More text is needed. Every pattern is bounded in length, so a match is never undecided for long."""
_MAX_GAP = 64
_MAX_NAME = 256


def match(text: str, start: int, literals: Sequence[str], final: bool) -> int:
    """Match `literals` one after another. A little white space may come before each literal except the first."""
    at = start
    for index, literal in enumerate(literals):
        if index > 0:
            gap = text[at : at + _MAX_GAP]
            at += len(gap) - len(gap.lstrip())
        if not text.startswith(literal, at):
            cut_short = len(text) - at < len(literal) and literal.startswith(text[at:])
            return UNDECIDED if cut_short and not final else NO
        at += len(literal)
    return at


def match_any(text: str, start: int, patterns: Sequence[Sequence[str]], final: bool) -> int:
    """Return the result of the first pattern that is not ruled out."""
    for literals in patterns:
        if (end := match(text, start, literals, final)) != NO:
            return end
    return NO


def match_name(text: str, start: int, patterns: Sequence[Sequence[str]], closer: str, final: bool) -> tuple[int, str]:
    """Match one of `patterns`, then a name on the same line, then the character `closer`. Also returns the name."""
    at = match_any(text, start, patterns, final)
    if at < 0:
        return at, ""
    written, closed, _ = text[at : at + _MAX_NAME + 1].partition(closer)
    if "\n" in written or "<" in written or len(written) > _MAX_NAME:
        return NO, ""
    if not closed:
        return NO if final else UNDECIDED, ""
    name = bare_name(written)
    return (at + len(written) + 1, name) if name else (NO, "")


def bare_name(written: str) -> str:
    """Return a name without the white space and the quotation marks that models sometimes put around it."""
    return written.strip().strip("\"'")
