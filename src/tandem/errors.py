"""Errors whose text is written for the user: each names the cause and the cure."""

import difflib
from collections.abc import Iterable

LOSSY_FIGURES = "docs/performance.md#lossy-options"
"""Where the quality that each lossy option loses is measured. Every message that advises such an option names it."""


class TandemError(Exception):
    """A command cannot go on. The command line prints the message without a traceback."""


class RequestError(Exception):
    """One request is refused or has failed. `status` is the HTTP status that fits."""

    def __init__(self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


def nearest(word: str, known: Iterable[str], cutoff: float = 0.55) -> str:
    """Return a sentence that suggests the closest known word, to append to an error. Returns "" if none is close."""
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""


def misspelling(word: str, known: Iterable[str]) -> str:
    """Suggest the known word that `word` seems to be a typo of.

    This is stricter than `nearest`, since unknown words are allowed.
    """
    of_similar_length = [other for other in known if abs(len(other) - len(word)) <= 2]
    return nearest(word.lower(), of_similar_length, cutoff=0.8)
