"""Decides how long to wait before a restart, when to stop restarting, and when to suspect the graphs or the link."""

import math
import time
from collections import deque

from tandem.engine.faults import Fault
from tandem.errors import TandemError

_MAX_FAULTS_IN_A_ROW = 8
_MAX_STARTS_WITHOUT_CANARY = 3
_STABLE_SECONDS = 120.0
"""The count of faults in a row starts again if the workers ran this long, or produced a token."""
_NON_FINITE_LIMIT, _NON_FINITE_SECONDS = 3, 600.0
"""This many non-finite spans within this time count as frequent."""
_POLLING_TIMEOUT_SECONDS = 600.0
"""A second timeout of the polling link within this time counts as frequent."""


class RestartPolicy:
    """One replica's recent faults, and the limits on them."""

    def __init__(self) -> None:
        self._faults_in_a_row = 0
        self._starts_without_canary = 0
        self._tokens_at_start, self._ready_at = 0, 0.0
        self._non_finite: deque[float] = deque(maxlen=_NON_FINITE_LIMIT)
        """The times of the latest non-finite spans."""
        self._last_polling_timeout = -math.inf

    def workers_ready(self, tokens_produced: int) -> None:
        """Record a start whose workers have yet to pass the canary."""
        self._starts_without_canary += 1
        self._tokens_at_start, self._ready_at = tokens_produced, time.perf_counter()

    def allow_new_starts(self) -> None:
        """Forget the starts that failed the canary. Call this when it passes, or when the next start will differ."""
        self._starts_without_canary = 0

    def backoff(self, fault: Fault, tokens_produced: int, caused_by_request: bool) -> float:
        """Count a fault, and return the seconds to wait before the next start.

        The wait doubles with each fault in a row. Raises TandemError if the workers should not be started again.
        """
        produced = tokens_produced > self._tokens_at_start
        stable = produced or caused_by_request or time.perf_counter() - self._ready_at > _STABLE_SECONDS
        self._faults_in_a_row = 1 if stable else self._faults_in_a_row + 1
        if self._faults_in_a_row >= _MAX_FAULTS_IN_A_ROW or self._starts_without_canary >= _MAX_STARTS_WITHOUT_CANARY:
            raise TandemError(f"The workers keep failing: {fault}")
        return min(0.25 * (2 ** (self._faults_in_a_row - 1) - 1), 30.0)

    def count_non_finite(self, spans: int) -> bool:
        """Count spans that produced NaN or infinity. Returns whether such spans are now frequent."""
        now = time.perf_counter()
        self._non_finite.extend([now] * spans)
        return len(self._non_finite) == _NON_FINITE_LIMIT and now - self._non_finite[0] < _NON_FINITE_SECONDS

    def count_polling_timeout(self) -> bool:
        """Count a timeout of the polling link. Returns whether such timeouts are now frequent."""
        previous, self._last_polling_timeout = self._last_polling_timeout, time.perf_counter()
        return self._last_polling_timeout - previous < _POLLING_TIMEOUT_SECONDS
