"""Decides whether the next step is a prefill or a decode, when there is work of both kinds.

Usually the two alternate, and chunks are kept small so that decoding streams never wait long. Under tensor parallel, a
small chunk cannot hide its exchanges behind its compute. There the chunks stay large, and the card is shared by time.
"""

TIME_SHARED_CHUNK = 2048
"""A prefill's chunks keep this many tokens while the card is shared by time. Smaller chunks would slow the prefill,
because a chunk's launches and exchanges cost the host about the same at any size."""
_DECODE_SHARE = 0.25
"""The share of the card's time that decoding streams keep during a prefill, when the card is shared by time."""


class Turns:
    """Keeps track of whose turn it is."""

    def __init__(self, by_time: bool) -> None:
        self._by_time = by_time
        self._last_was_decode = False
        self._owed_seconds = 0.0
        """How much longer the decodes may run before the next prefill step."""

    @property
    def prefill_goes_first(self) -> bool:
        return self._last_was_decode and self._owed_seconds <= 0

    def planned(self, is_decode: bool) -> None:
        self._last_was_decode = is_decode

    def completed(self, is_decode: bool, seconds: float, any_decoding: bool) -> None:
        """Account for a step that took `seconds`. `any_decoding` says whether some stream is decoding now."""
        if not (self._by_time and any_decoding):
            self._owed_seconds = 0.0
        elif is_decode:
            self._owed_seconds = max(self._owed_seconds - seconds, 0.0)
        else:
            self._owed_seconds += seconds * _DECODE_SHARE / (1 - _DECODE_SHARE)
