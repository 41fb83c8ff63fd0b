"""Estimates acceptance: the chance that a draft is right when the drafts before it were right."""

import logging

log = logging.getLogger("tandem")

_SEQUENCE_WINDOW = 32
"""About how many recent drafts a sequence's estimate rests on. Answers change between prose, code and quotations."""
_PRIOR_WEIGHT = 8
"""A sequence's estimate starts from a prior, which counts as much as this many drafts and fades as they do."""
_SERVER_WINDOW = 100
_USUAL_WINDOW = 2000


class SequenceAcceptance:
    """One source's acceptance in one sequence."""

    def __init__(self) -> None:
        self._right = 0.0
        self._judged = 0.0
        self._prior_weight = float(_PRIOR_WEIGHT)

    def estimate(self, prior: float) -> float:
        return (self._right + self._prior_weight * prior) / (self._judged + self._prior_weight)

    def observe(self, judged: int, right: int) -> None:
        decay = (1 - 1 / _SEQUENCE_WINDOW) ** judged
        self._right = self._right * decay + right
        self._judged = self._judged * decay + judged
        self._prior_weight *= decay


class DrafterAcceptance:
    """The drafter's acceptance over all sequences. It is the prior for a new sequence.

    It also warns when acceptance collapses, because a faulty card can cause that.
    """

    def __init__(self) -> None:
        self.recent = 0.75
        self.collapses = 0
        self._usual = 0.0
        """The acceptance over a long time. It is not updated during a collapse."""
        self._judged = 0
        self._collapsed = False

    def observe(self, judged: int, right: int) -> None:
        self._judged += judged
        self.recent += (right - judged * self.recent) / _SERVER_WINDOW
        if self._collapsed:
            self._collapsed = self.recent <= self._usual / 2
            return
        self._usual += (right - judged * self._usual) / min(self._judged, _USUAL_WINDOW)
        if self._usual > 0.4 and self.recent < self._usual / 5:
            self._collapsed = True
            self.collapses += 1
            log.warning(
                "Draft acceptance has collapsed from %.0f%% to %.0f%%. Unusual text can do this; so can a faulty card.",
                100 * self._usual,
                100 * self.recent,
            )
