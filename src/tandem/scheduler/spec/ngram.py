"""Finds drafts by copying from the context. vLLM calls this the n-gram method, or prompt lookup.

When a sequence's last tokens have occurred before, the tokens that followed them then are likely to follow again. An
agent that rewrites a file repeats its context in this way.
"""

import itertools
import operator
from array import array

import numpy as np

_HASH_WEIGHTS = (1, 1_000_003, 998_244_353, 31_415_926_535, 271_828_182_845, 1_618_033_988_749)
_NGRAM = len(_HASH_WEIGHTS)
_MATCH_TOKENS = 8
"""How many of the last tokens must have occurred before."""
_NUMPY_ABOVE = 64
"""More new tokens than this are hashed with NumPy. For fewer, a loop is faster."""


class NgramProposer:
    """A hash table of one sequence's runs of six tokens. A look-up costs the same at any context length."""

    def __init__(self, max_len: int) -> None:
        self._size = 2 * max_len + 1
        self._ends: np.ndarray | None = None
        """For each hash, the position at which the latest run with that hash ends."""
        self._indexed = _NGRAM
        self._distance = 0
        """How far back the last copy was. The same distance is tried first, so that a copy stays with one passage."""

    def propose(self, keys: "array[int]", count: int) -> list[int]:
        """Return up to `count` tokens that followed the last tokens of `keys` earlier. A copy ends before an image."""
        length = len(keys)
        if length <= _MATCH_TOKENS:
            return []
        ends = self._index(keys)
        for end in (length - self._distance, int(ends[self._hash(keys, length)])):
            if _MATCH_TOKENS <= end < length and keys[end - _MATCH_TOKENS : end] == keys[length - _MATCH_TOKENS :]:
                self._distance = length - end
                return list(itertools.takewhile(lambda key: key >= 0, keys[end : end + count]))
        return []

    def _hash(self, keys: "array[int]", end: int) -> int:
        return int(sum(map(operator.mul, keys[end - _NGRAM : end], _HASH_WEIGHTS))) % self._size

    def _index(self, keys: "array[int]") -> np.ndarray:
        """Add the runs that end before the last token to the table, and return the table."""
        if self._ends is None:
            self._ends = np.zeros(self._size, np.int32)
        first, last = self._indexed, len(keys)
        if last - first > _NUMPY_ABOVE:
            values = np.frombuffer(keys, np.int64)
            sums = sum(
                values[first - _NGRAM + index : last - _NGRAM + index] * weight
                for index, weight in enumerate(_HASH_WEIGHTS)
            )
            self._ends[sums % self._size] = np.arange(first, last)
        else:
            for end in range(first, last):
                self._ends[self._hash(keys, end)] = end
        self._indexed = last
        return self._ends
