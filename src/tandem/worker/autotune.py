"""Choosing among candidate kernels: each is checked on this card, and the fastest of the right ones serves.

A stage's ranks choose together. Work that they all repeat must agree to the last bit, and a step is as slow as its
slowest rank.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tandem.contracts.deployment import CheckResult
from tandem.contracts.messages import Progress
from tandem.device.accelerator import Accelerator
from tandem.device.parallel import ParallelGroups
from tandem.host.probe_cache import ProbeCache
from tandem.kernels.selftest.compare import describe

_REFERENCE_HANDICAP = 1.5
"""Our kernels are batch-invariant and the library's are not, so the library must win clearly."""
_REFERENCE_MARGIN_SECONDS = 1e-5


@dataclass(frozen=True)
class Candidate:
    name: str
    check: Callable[[], str]
    """Raises if the result is wrong; otherwise says how close it was."""
    seconds: Callable[[], float]


class Autotuner:
    def __init__(
        self,
        accelerator: Accelerator,
        groups: ParallelGroups,
        cache: ProbeCache,
        banned: dict[str, str],
        report: Callable[[Progress], None],
    ) -> None:
        self._accelerator = accelerator
        self._groups = groups
        self._cache = cache
        self._banned = banned
        self._report = report
        self._selected: dict[str, str] = {}
        self._times: dict[str, dict[str, float]] = {}
        self.checks: list[CheckResult] = []

    def select(self, subject: str, context: str, candidates: list[Candidate]) -> int:
        """Every rank of the stage calls this at the same point, and gets the index of its winner.

        `subject` is a kind of work and perhaps a shape: `decode int4 product [5120 x 8704]`. Ranks with the same kind
        choose alike, whatever their shapes. The last candidate is the reference, which needs no check. `context` is
        whatever else decides the result.
        """
        names, kind = [candidate.name for candidate in candidates], _kind(subject)
        key = f"kernel {subject} {context} {names}"
        winner = self._selected.get(key) or self._recall(key, subject, candidates)
        votes = {tuple(vote) for vote in self._groups.all_gather_object([kind, winner])}
        unanimous = len(votes) == len({other for other, _ in votes}) and all(name for _, name in votes)
        if winner is None or not unanimous:
            if key not in self._times:
                self._times[key] = self._race(key, subject, candidates)
            tables = [
                times for other, times in self._groups.all_gather_object([kind, self._times[key]]) if other == kind
            ]
            winner = min(names, key=lambda name: max(times.get(name, math.inf) for times in tables))
            if len(candidates) > 1:
                self._cache.put(key, winner)
        self._selected[key] = winner
        return names.index(winner)

    def _recall(self, key: str, subject: str, candidates: list[Candidate]) -> str | None:
        """An earlier start's winner. Only the race is skipped: the winner is checked again at every start."""
        if len(candidates) == 1:
            return candidates[0].name
        earlier = self._cache.get(key)
        winner = next((candidate for candidate in candidates if candidate.name == earlier), None)
        if winner is None or not (winner is candidates[-1] or self._check(subject, winner, remembered=True)):
            return None
        for title, detail in self._cache.get(f"{key} failures") or []:
            self.checks.append(CheckResult(title, False, detail, remembered=True))
        return winner.name

    def _race(self, key: str, subject: str, candidates: list[Candidate]) -> dict[str, float]:
        """Seconds by name, for the candidates that are right."""
        *rivals, reference = candidates
        first_check = len(self.checks)
        times = {rival.name: self._time(subject, rival) for rival in rivals if self._check(subject, rival)}
        if rivals:
            failures = [[check.subject, check.detail] for check in self.checks[first_check:] if not check.passed]
            self._cache.put(f"{key} failures", failures)
        seconds = reference.seconds() * _REFERENCE_HANDICAP + _REFERENCE_MARGIN_SECONDS if times else 0.0
        return times | {reference.name: seconds}

    def _check(self, subject: str, candidate: Candidate, remembered: bool = False) -> bool:
        title, trial = f"{subject}: {candidate.name}", _trial(subject, candidate)
        if trial in self._banned:
            self.checks.append(CheckResult(title, False, self._banned[trial], remembered=True))
            return False
        self._report(Progress(f"checking {subject}", trial=trial))
        try:
            self.checks.append(CheckResult(title, True, candidate.check(), remembered))
        except Exception as error:
            self._accelerator.synchronize()  # raises if the fault has taken the card with it, and the trial is banned
            self.checks.append(CheckResult(title, False, describe(error)))
        self._report(Progress(f"checking {subject}"))
        return self.checks[-1].passed

    def _time(self, subject: str, candidate: Candidate) -> float:
        self._report(Progress(f"timing {subject}", trial=_trial(subject, candidate)))
        seconds = candidate.seconds()
        self._report(Progress(f"timing {subject}"))
        return seconds


def _kind(subject: str) -> str:
    return subject.partition(" [")[0]


def _trial(subject: str, candidate: Candidate) -> str:
    """Without the shape: a kernel that crashed a card at one shape is not tried at the next."""
    return f"kernel {_kind(subject)}: {candidate.name}"
