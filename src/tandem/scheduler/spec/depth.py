"""Chooses how many drafts the drafter makes in a step. The drafter runs once for all the step's sequences."""

from tandem.contracts.step import Capacity
from tandem.scheduler.spec.acceptance import DrafterAcceptance
from tandem.scheduler.spec.budget import Offer, RowBudget
from tandem.scheduler.spec.policy import DraftPolicy
from tandem.scheduler.spec.proposal import Proposal

_REVIEW_EVERY = 4
"""How many steps keep a depth while the number of sequences stays the same. Choosing takes time on the host."""
_PROBE_EVERY = 64
_PROBE_STEPS = 4


class DepthChooser:
    """Picks the depth that would give the most tokens a second if every step used it."""

    def __init__(self, capacity: Capacity, budget: RowBudget, acceptance: DrafterAcceptance) -> None:
        self._capacity = capacity
        self._budget = budget
        self._acceptance = acceptance
        self._steps = 0
        self._best = capacity.depths[0]
        self._chosen_for: tuple[int, int] | None = None
        """The number of sequences, and the period of steps, for which `_best` was chosen."""

    def choose(self, policies: list[DraftPolicy]) -> int:
        """Return the depth for a step of the sequences that have these policies."""
        depths = self._capacity.depths_for(len(policies))
        if len(depths) == 1:
            return depths[0]
        situation = len(policies), self._steps // _REVIEW_EVERY
        if situation != self._chosen_for:
            self._chosen_for, self._best = situation, self._fastest(policies, depths)
        if self._best == 0 and self._steps % _PROBE_EVERY < _PROBE_STEPS:
            return depths[1]  # Without any drafts, nothing would show that the drafter has become useful again.
        return self._best

    def count_step(self) -> None:
        self._steps += 1

    def _fastest(self, policies: list[DraftPolicy], depths: tuple[int, ...]) -> int:
        deepest = Proposal("drafter", depths[-1])
        chances = [policy.chances(deepest, self._acceptance) for policy in policies]

        def speed(depth: int) -> float:
            return self._budget.allocate([Offer(1, own[:depth]) for own in chances], depth).speed

        return max(depths, key=speed)
