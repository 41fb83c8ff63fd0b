"""N-gram drafts (prompt lookup): copied from the context, for answers that repeat it, as when a file is rewritten."""

import itertools
import operator
from array import array

import numpy as np

_WEIGHTS = (1, 1_000_003, 998_244_353, 31_415_926_535, 271_828_182_845, 1_618_033_988_749)
_GRAM = len(_WEIGHTS)
_MIN_MATCH = 8
_MAX_MATCH = 128


class NgramProposer:
    """Indexes each run of six tokens once, so a look-up costs the same at any context length."""

    def __init__(self, max_len: int) -> None:
        self._size = 2 * max_len + 1
        self._ends: np.ndarray | None = None
        """By hash: where the latest such run ends."""
        self._indexed = _GRAM
        self._distance = 0
        self._match = _MIN_MATCH

    def propose(self, keys: "array[int]", count: int) -> list[int]:
        """Up to `count` tokens that followed the last few when those came before."""
        length = len(keys)
        if length <= self._match:
            return []
        ends = self._index(keys)
        for end in (length - self._distance, int(ends[self._hash(keys, length)])):
            if self._match <= end < length and keys[end - self._match : end] == keys[length - self._match :]:
                self._distance = length - end
                return list(itertools.takewhile(lambda key: key >= 0, keys[end : end + count]))
        return []

    def learn(self, paid: bool) -> None:
        """Ask for a longer match after a copy that did worse than the drafter would have."""
        self._match = max(self._match // 2, _MIN_MATCH) if paid else min(self._match * 2, _MAX_MATCH)

    def _hash(self, keys: "array[int]", end: int) -> int:
        return int(sum(map(operator.mul, keys[end - _GRAM : end], _WEIGHTS))) % self._size

    def _index(self, keys: "array[int]") -> np.ndarray:
        if self._ends is None:
            self._ends = np.zeros(self._size, np.int32)
        first, last = self._indexed, len(keys)
        if last - first > 64:
            values = np.frombuffer(keys, np.int64)
            sums = sum(values[first - _GRAM + i : last - _GRAM + i] * weight for i, weight in enumerate(_WEIGHTS))
            self._ends[sums % self._size] = np.arange(first, last)
        else:
            for end in range(first, last):
                self._ends[self._hash(keys, end)] = end
        self._indexed = last
        return self._ends
