"""Finds stop strings in text that is still arriving."""

from collections.abc import Sequence


class StopStrings:
    """Finds the first stop string in one output. Text that may be the start of a stop string is held back."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, may_stop: bool = True) -> str:
        """Add text, and return the text that can be shown. Sets `matched` to the stop string that is complete first."""
        text = self._held + text
        if may_stop:
            new = len(self._held)
            found = [(text.find(stop, max(0, new - len(stop) + 1)), stop) for stop in self._stops]
            ends = [(start + len(stop), start, stop) for start, stop in found if start >= 0]
            if ends:
                end, start, self.matched = min(ends)
                self._held = ""
                return text[: end if self._include_stop else start]
        safe = min(self._possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def would_match(self, text: str) -> bool:
        """Tell whether feeding `text` would complete a stop string."""
        return any(stop in self._held + text for stop in self._stops)

    def flush(self) -> str:
        """Return the text that is held back, and forget it."""
        held, self._held = self._held, ""
        return held

    @staticmethod
    def _possible_start(text: str, stop: str) -> int:
        """Return the first index from which the rest of `text` is a prefix of `stop`, or the length of `text`."""
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        return len(text) if start < 0 else start
