"""Ends a code completion at a line break, as llama.cpp's `n_indent` and `t_max_predict_ms` ask."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LineLimits:
    """The conditions under which a completion gets no further line. The first line is never cut."""

    min_indent: int = 0
    """A line must start with at least this many spaces or tabs, unless the line is blank."""
    seconds: float | None = None
    """No line starts later than this after the first token."""


class LineLimiter:
    """Passes a completion's text on, up to the first line that breaks the limits."""

    def __init__(self, limits: LineLimits) -> None:
        self.reached = False
        self._limits = limits
        self._held: list[str] = []
        """A line break and the white space after it, which are dropped if the next line is cut."""
        self._indent = 0

    def feed(self, text: str, seconds: float) -> str:
        """Add text that came `seconds` after the first token, and return the text that is now certain."""
        is_late = self._limits.seconds is not None and seconds > self._limits.seconds
        shown: list[str] = []
        for character in text:
            if character in "\r\n":
                self._held.append(character)
                self._indent = 0
            elif self._held and character in " \t":
                self._held.append(character)
                self._indent += 1
            elif self._held and (is_late or self._indent < self._limits.min_indent):
                self.reached = True
                self._held = []
                break
            else:
                shown += (self.flush(), character)
        return "".join(shown)

    def flush(self) -> str:
        """Return the white space that is held back."""
        held, self._held = "".join(self._held), []
        return held
