"""Plans a decode step: which sequences are in it, which drafts each verifies, and how deep the drafter drafts.

With one pipeline stage, a step is usually planned while the previous step is still in flight (async scheduling). Its
decodes are then *device-fed*: they take their tokens and the drafter's drafts from the device. Drafts that the host
makes, by copying or from a grammar, need the previous step's tokens. To use them, the planner waits for that result and
plans *host-fed* decodes, which leaves the device idle for a moment. With several stages every decode is host-fed.
"""

import math
from dataclasses import dataclass, field

from tandem.contracts.step import Capacity, Decode, StepTime
from tandem.scheduler.admission import RunQueue
from tandem.scheduler.mask_waits import MaskWaits
from tandem.scheduler.sequence import RunningSequence
from tandem.scheduler.spec.acceptance import DrafterAcceptance
from tandem.scheduler.spec.budget import Allocation, Offer, RowBudget
from tandem.scheduler.spec.depth import DepthChooser
from tandem.scheduler.spec.proposal import NO_DRAFTS, Proposal

_ROUND_TRIP_SECONDS = 0.001
"""About how long the device is idle when the host waits for one step's result before it plans the next step."""


@dataclass(slots=True, eq=False)
class _Candidate:
    """A sequence that could be in the step, with all the drafts that it could verify."""

    running: RunningSequence
    proposal: Proposal
    known: list[int] = field(default_factory=list)
    """The known tokens that a host-fed decode runs. A device-fed decode has one, which the host has not seen."""
    masks: list[bytes | None] = field(default_factory=list)

    @property
    def num_known(self) -> int:
        return len(self.known) or 1


@dataclass(slots=True)
class ScheduledDecode:
    """The scheduler's record of one decode in flight."""

    running: RunningSequence
    decode: Decode
    proposal: Proposal
    """The drafts that the decode verifies."""
    masks_follow: bool = False


@dataclass
class DecodeStep:
    """The decodes of one plan, and how many drafts the drafter makes for each of them."""

    decodes: list[ScheduledDecode]
    depth: int


class DecodePlanner:
    """Builds decode steps from the running sequences that have finished their prefill."""

    def __init__(self, capacity: Capacity, stages: int, masks: MaskWaits) -> None:
        self.acceptance = DrafterAcceptance()
        self._capacity = capacity
        self._stages = stages
        self._masks = masks
        self._max_drafts = capacity.max_query_len - 1 if capacity.speculates else 0
        self._budget = RowBudget(capacity)
        self._depths = DepthChooser(capacity, self._budget, self.acceptance)

    def set_step_times(self, stages: list[list[StepTime]]) -> None:
        self._budget.set_step_times(stages)

    def plan(self, queue: RunQueue) -> DecodeStep | None:
        """Return the next decode step and reserve its pages, or return None if no step should start now."""
        decoding = [running for running in queue.running if not running.prefilling]
        if self._stages == 1 and any(running.midway_is_due and running.decodes_in_flight for running in decoding):
            return None  # A snapshot needs a known position. Waiting for one result costs less than skipping a step.
        candidates = [candidate for running in decoding if (candidate := self._candidate(running))]
        if self._masks.plan_deadline < math.inf:
            return None
        most = math.ceil(len(decoding) / self._stages)  # Each stage of a pipeline works on its own share.
        while candidates:
            chosen = self._select(candidates, most)
            depth = self._depths.choose([candidate.running.sequence.draft_policy for candidate in chosen])
            allocation = self._allocate(chosen, depth)
            if self._waiting_is_faster(chosen, allocation, depth):
                return None
            if decodes := _schedule_with_pages(queue, chosen, allocation.lengths, depth):
                self._depths.count_step()
                return DecodeStep(decodes, depth)
            # None of the chosen could get pages, but the other sequences may need no new ones.
            candidates = [one for one in candidates if one not in chosen and not one.running.released]
        return None

    def _candidate(self, running: RunningSequence) -> _Candidate | None:
        """Return what the sequence could run now, or None if it must skip this step."""
        if not running.decodes_in_flight:
            return self._host_fed(running)
        sequence = running.sequence
        ends_in_flight = len(sequence.tokens) + running.decodes_in_flight >= sequence.max_len
        if self._stages > 1 or ends_in_flight:
            return None
        if _needs_masks(running, running.depth) and sequence.grammar and not sequence.grammar.overlaps:
            return None  # Its grammar is slow. It will be host-fed once its result and its masks are there.
        return _Candidate(running, Proposal("drafter", running.depth))

    def _host_fed(self, running: RunningSequence) -> _Candidate | None:
        sequence = running.sequence
        if running.decoding:
            room = min(self._max_drafts, sequence.max_len - len(sequence.tokens) - 1)
            proposal = self._propose(running, Proposal.of("drafter", running.drafts)).shortened(room)
            known = sequence.tokens[running.num_computed :]
        else:  # The first decode runs the prompt's tail. It has no drafts, so that the first token comes soonest.
            room, proposal, known = 0, NO_DRAFTS, sequence.tokens[running.tail_start :]
        if sequence.grammar is None:
            return _Candidate(running, proposal, known)
        allowed = self._masks.before_plan(sequence, proposal, max_forced=room)
        if allowed is None:
            return None
        return _Candidate(running, allowed.proposal.shortened(room), known, allowed.masks)

    def _propose(self, running: RunningSequence, drafter: Proposal) -> Proposal:
        sequence = running.sequence
        return sequence.draft_policy.propose(drafter, sequence.keys, self._capacity.max_copy_tokens, self.acceptance)

    def _select(self, candidates: list[_Candidate], most: int) -> list[_Candidate]:
        """Return up to `most` candidates whose required rows fit one shape."""
        if len(candidates) > most:
            candidates = sorted(candidates, key=lambda candidate: candidate.running.last_step)[:most]
        if self._fits(candidates):
            return candidates
        # Only a prompt's tail can be too long to fit beside the others. The tails then get a step of their own.
        tails = [candidate for candidate in candidates if candidate.num_known > 1]
        while not self._fits(tails):
            tails.pop()
        return tails

    def _fits(self, candidates: list[_Candidate]) -> bool:
        query_lens = [one.num_known + self._budget.required_drafts(one.proposal.length) for one in candidates]
        return self._capacity.shape_for(query_lens) is not None

    def _allocate(self, candidates: list[_Candidate], depth: int) -> Allocation:
        offers = [
            Offer(one.num_known, one.running.sequence.draft_policy.chances(one.proposal, self.acceptance))
            for one in candidates
        ]
        return self._budget.allocate(offers, depth)

    def _waiting_is_faster(self, candidates: list[_Candidate], now: Allocation, depth: int) -> bool:
        """Return whether the drafts that the host could add are worth waiting for the results in flight."""
        later = [self._after_waiting(candidate) for candidate in candidates]
        if all(after is before for after, before in zip(later, candidates, strict=True)) or not self._fits(later):
            return False
        allocation = self._allocate(later, depth)
        return allocation.tokens / (allocation.seconds + _ROUND_TRIP_SECONDS) > now.speed

    def _after_waiting(self, candidate: _Candidate) -> _Candidate:
        """Return the candidate with the proposal that it is likely to have once its results are in."""
        running, sequence = candidate.running, candidate.running.sequence
        if not running.decodes_in_flight:
            return candidate
        if sequence.grammar:
            forced = sequence.grammar.forced_until - len(sequence.tokens) - running.tokens_in_flight
            forced = min(forced, self._max_drafts)
            if forced > running.depth:
                return _Candidate(running, Proposal("grammar", forced, forced=forced))
        # A sequence that repeats its context before the step in flight will probably still do so after that step.
        proposal = self._propose(running, candidate.proposal)
        return candidate if proposal is candidate.proposal else _Candidate(running, proposal)


def _needs_masks(running: RunningSequence, num_drafts: int) -> bool:
    """Return whether a device-fed decode with this many drafts could reach a position that its grammar limits."""
    sequence = running.sequence
    reach = len(sequence.tokens) + running.tokens_in_flight + num_drafts
    return sequence.grammar is not None and reach >= sequence.grammar.free_until


def _schedule_with_pages(
    queue: RunQueue, candidates: list[_Candidate], lengths: list[int], depth: int
) -> list[ScheduledDecode]:
    """Schedule the candidates that can get pages for their rows and for the drafts that the drafter then makes."""
    decodes = []
    for candidate, num_drafts in zip(candidates, lengths, strict=True):
        running = candidate.running
        positions = len(running.sequence.tokens) + running.tokens_in_flight + num_drafts + depth + 1
        if not running.released and queue.grow(running, positions):
            decodes.append(_schedule(candidate, num_drafts, depth))
    # To get its pages, a sequence may have preempted one that comes earlier in the list.
    return [scheduled for scheduled in decodes if not scheduled.running.released]


def _schedule(candidate: _Candidate, num_drafts: int, depth: int) -> ScheduledDecode:
    """Make the candidate's decode, and record in its sequence that the decode is in flight."""
    running, proposal = candidate.running, candidate.proposal.shortened(num_drafts)
    if candidate.known:
        masks = candidate.masks[: num_drafts + 1]
        start = len(running.sequence.tokens) - len(candidate.known)
        decode = Decode(running.slot, num_drafts, start, candidate.known + proposal.tokens, masks if any(masks) else [])
        scheduled = ScheduledDecode(running, decode, proposal)
    else:
        decode = Decode(running.slot, num_drafts)
        scheduled = ScheduledDecode(running, decode, proposal, masks_follow=_needs_masks(running, num_drafts))
    running.decoding = True
    running.depth = depth
    running.decodes_in_flight += 1
    running.tokens_in_flight += num_drafts + 1
    return scheduled
