"""Logs refused requests with their reasons, at a bounded rate."""

import logging
import re
from collections import Counter

from tandem.errors import RequestError

log = logging.getLogger(__name__)

LINES_PER_INTERVAL = 5
"""The limit applies to each status separately, so that many refusals of one kind do not hide another kind."""
# A message quotes the request only after a colon, or in quotation marks.
_QUOTING = re.compile(r""": (?!\d+ tokens >|it has at least|--)|\s['"]""")


class RefusalLog:
    """Logs the first few refusals of each status in an interval, and counts the rest."""

    def __init__(self, write_lines: bool) -> None:
        self._write_lines = write_lines
        self._counts: Counter[int] = Counter()

    def refused(self, scope_path: str, error: RequestError) -> None:
        if not self._write_lines:
            return
        self._counts[error.status] += 1
        if self._counts[error.status] <= LINES_PER_INTERVAL:
            log.info("%s refused with %d: %s", _one_line(scope_path, 100), error.status, reason(error))

    def end_interval(self) -> None:
        """Log how many refusals got no line of their own, and start a new interval."""
        for status, count in sorted(self._counts.items()):
            if count > LINES_PER_INTERVAL:
                log.info("%d more requests were refused with %d", count - LINES_PER_INTERVAL, status)
        self._counts.clear()


def reason(error: RequestError) -> str:
    """Return the error's message, cut before the first text that may quote the request.

    Prompts must not reach the log.
    """
    message = str(error)
    field = next((name for name in (f"{error.param}: ", "The request body: ") if message.startswith(name)), "")
    return _one_line(field + _QUOTING.split(message.removeprefix(field), maxsplit=1)[0], 300)


def _one_line(text: str, length: int) -> str:
    return "".join(character if character.isprintable() else "?" for character in text[:length])
