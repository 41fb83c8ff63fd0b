"""Keeps the draft head's spare rows filled with tokens that prompts and answers have used."""

from array import array

import numpy as np

from tandem.contracts.step import initial_draft_vocab


class DraftVocab:
    def __init__(self, vocab_size: int, rows: int) -> None:
        initial = initial_draft_vocab(vocab_size, rows) if rows else []
        self._first_spare = len(initial)
        self._added = [-1] * (rows - len(initial) if vocab_size > rows else 0)
        self._next = 0
        self._changes: dict[int, int] = {}
        self._listed = np.zeros(vocab_size, bool)
        self._listed[initial] = True

    def add_prompt(self, keys: "array[int]") -> None:
        if self._added:
            tokens = np.frombuffer(keys, np.int64)
            tokens = tokens[tokens >= 0]
            latest = tokens[~self._listed[tokens]][-4 * len(self._added) :]
            self.add(np.unique(latest)[: len(self._added)].tolist())

    def add(self, tokens: list[int]) -> None:
        for token in tokens if self._added else ():
            if self._listed[token]:
                continue
            if (oldest := self._added[self._next]) >= 0:
                self._listed[oldest] = False
            self._listed[token] = True
            self._added[self._next] = self._changes[self._first_spare + self._next] = token
            self._next = (self._next + 1) % len(self._added)

    def take_changes(self) -> list[tuple[int, int]]:
        changes, self._changes = self._changes, {}
        return list(changes.items())
