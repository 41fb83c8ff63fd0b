"""Chooses the draft vocabulary: the tokens that the drafter's small output head scores.

Most entries are fixed, and hold the most frequent tokens. The spare entries follow the tokens that prompts and answers
use, so that text in other languages is drafted well too.
"""

from array import array

import numpy as np

from tandem.contracts.step import initial_draft_vocab


class DraftVocab:
    """The scheduler's record of the draft vocabulary. A new token replaces the token that was added longest ago."""

    def __init__(self, vocab_size: int, size: int) -> None:
        initial = initial_draft_vocab(vocab_size, size) if size else []
        self._first_spare = len(initial)
        self._spare = [-1] * (size - len(initial) if vocab_size > size else 0)
        """The token in each spare entry, or -1."""
        self._next = 0
        self._changes: dict[int, int] = {}
        self._listed = np.zeros(vocab_size, bool)
        self._listed[initial] = True

    def add_prompt(self, keys: "array[int]") -> None:
        """Add a prompt's tokens. If they do not all fit, take them from the prompt's end."""
        if not self._spare:
            return
        tokens = np.frombuffer(keys, np.int64)
        tokens = tokens[tokens >= 0]
        latest = tokens[~self._listed[tokens]][-4 * len(self._spare) :]
        self.add(np.unique(latest)[: len(self._spare)].tolist())

    def add(self, tokens: list[int]) -> None:
        if not self._spare:
            return
        for token in tokens:
            if self._listed[token]:
                continue
            if (oldest := self._spare[self._next]) >= 0:
                self._listed[oldest] = False
            self._listed[token] = True
            self._spare[self._next] = self._changes[self._first_spare + self._next] = token
            self._next = (self._next + 1) % len(self._spare)

    def take_changes(self) -> list[tuple[int, int]]:
        """Return the (index, token) entries that the ranks have not been sent yet."""
        changes, self._changes = self._changes, {}
        return list(changes.items())
