"""When to restart the workers, after how long, and when to give up on them or on their graphs."""

import time
from collections import deque

from tandem.engine.faults import Fault
from tandem.errors import TandemError

_MAX_FAULTS_IN_A_ROW = 8
_MAX_STARTS_WITHOUT_CANARY = 3
_STABLE_SECONDS = 120.0
"""Workers that lasted this long, or produced a token, did not fail "in a row"."""
_NON_FINITE_LIMIT, _NON_FINITE_SECONDS = 3, 600.0


class RestartPolicy:
    def __init__(self) -> None:
        self._faults_in_a_row = 0
        self._starts_without_canary = 0
        self._tokens_at_start, self._ready_at = 0, 0.0
        self._non_finite: deque[float] = deque(maxlen=_NON_FINITE_LIMIT)

    def workers_ready(self, tokens_produced: int) -> None:
        self._starts_without_canary += 1
        self._tokens_at_start, self._ready_at = tokens_produced, time.perf_counter()

    def allow_new_starts(self) -> None:
        """The canary has passed, or the next start will differ from those that failed it."""
        self._starts_without_canary = 0

    def backoff(self, fault: Fault, tokens_produced: int, explained: bool) -> float:
        """Seconds to wait before the next start. `explained`: a request was to blame. Raises TandemError to give up."""
        produced = tokens_produced > self._tokens_at_start
        stable = produced or explained or time.perf_counter() - self._ready_at > _STABLE_SECONDS
        self._faults_in_a_row = 1 if stable else self._faults_in_a_row + 1
        if self._faults_in_a_row >= _MAX_FAULTS_IN_A_ROW or self._starts_without_canary >= _MAX_STARTS_WITHOUT_CANARY:
            raise TandemError(f"The workers keep failing: {fault}")
        return min(0.25 * (2 ** (self._faults_in_a_row - 1) - 1), 30.0)

    def count_non_finite(self, spans: int) -> bool:
        """Whether they now come too often to be chance."""
        now = time.perf_counter()
        self._non_finite.extend([now] * spans)
        return len(self._non_finite) == _NON_FINITE_LIMIT and now - self._non_finite[0] < _NON_FINITE_SECONDS
