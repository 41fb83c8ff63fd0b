"""How many drafts to make, from the load and from how many have been accepted lately."""

import logging

log = logging.getLogger("tandem")

# A step's cost on CPU ranks, which are not timed, in units of one pass over the weights.
_COST_PER_DRAFT = 0.05
_COST_PER_SEQUENCE = 0.012
_COST_PER_ROW = 0.005

_PROBE_EVERY = 64
_PROBE_STEPS = 4
_RECENT_DRAFTS = 100
_USUAL_DRAFTS = 2000


class DepthPolicy:
    def __init__(self, depths: tuple[int, ...]) -> None:
        self.acceptance = 0.75
        """The chance that a draft is right when those before it were."""
        self.collapses = 0
        self.step_seconds: dict[tuple[int, int], float] = {}
        """By (sequences, depth), as measured on the cards."""
        self._depths = depths
        self._steps = 0
        self._judged = 0
        self._usual = 0.0
        self._collapsed = False

    def choose(self, sequences: int, query_len: int) -> int:
        allowed = [depth for depth in self._depths if depth < query_len] or [self._depths[0]]
        best = max(allowed, key=lambda depth: self._speed(sequences, depth))
        if best == 0 and len(allowed) > 1 and self._steps % _PROBE_EVERY < _PROBE_STEPS:
            return allowed[1]  # Without drafts nothing would show that they pay again.
        return best

    def count_step(self) -> None:
        self._steps += 1

    def observe(self, drafted: int, accepted: int) -> None:
        judged = min(accepted + 1, drafted)
        self._judged += judged
        self.acceptance += (accepted - judged * self.acceptance) / _RECENT_DRAFTS
        if not self._collapsed:
            self._usual += (accepted - judged * self._usual) / min(self._judged, _USUAL_DRAFTS)
        if self._collapsed and self.acceptance > self._usual / 2:
            self._collapsed = False
        elif not self._collapsed and self._usual > 0.4 and self.acceptance < self._usual / 5:
            self._collapsed = True
            self.collapses += 1
            log.warning(
                "Draft acceptance has collapsed from %.0f%% to %.0f%%. Unusual text can do this; so can a faulty card.",
                100 * self._usual,
                100 * self.acceptance,
            )

    def _speed(self, sequences: int, depth: int) -> float:
        tokens = sum(self.acceptance**drafts for drafts in range(depth + 1))
        if timed := [count for count, drafts in self.step_seconds if drafts == depth and count >= sequences]:
            return tokens / self.step_seconds[min(timed), depth]
        return tokens / (1 + _COST_PER_DRAFT * depth + sequences * (_COST_PER_SEQUENCE + _COST_PER_ROW * (depth + 1)))
