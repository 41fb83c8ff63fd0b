"""Keeps an error that comes again and again from flooding the log."""

import logging
import time

_LINES, _SECONDS = 30, 60.0


class RepeatFilter(logging.Filter):
    """Lets each line of code warn 30 times a minute. The next that gets through says how many were left out."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if "repeated" not in vars(record):  # Several handlers may ask about one record.
            vars(record)["repeated"] = self._count(record) > _LINES
        return not vars(record)["repeated"]

    def _count(self, record: logging.LogRecord) -> int:
        place, now = (record.pathname, record.lineno), time.perf_counter()
        began, count = self._windows.get(place, (now, 0))
        note = ""
        if now - began >= _SECONDS:
            note = f" ({count - _LINES} lines like this were left out)" if count > _LINES else ""
            began, count = now, 0
        elif count + 1 == _LINES:
            note = " (more lines like this are left out for up to a minute)"
        if note:
            record.msg, record.args = record.getMessage() + note, None
        self._windows[place] = (began, count + 1)
        return count + 1


def limit_repeated_errors() -> None:
    """Call once the log has its handlers. asyncio's errors then go to them too."""
    handlers, repeats = logging.getLogger("tandem").handlers, RepeatFilter()
    for handler in handlers:
        handler.addFilter(repeats)
    logging.getLogger("asyncio").handlers = handlers
