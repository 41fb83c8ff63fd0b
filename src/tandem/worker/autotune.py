"""Choosing among candidate kernels: each is checked on this card, and the fastest of the right ones serves.

A stage's ranks choose together. Work that they all repeat must agree to the last bit, and a step is as slow as its
slowest rank.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tandem.contracts.deployment import CheckResult
from tandem.contracts.messages import GRAPHS, Progress
from tandem.device.accelerator import Accelerator
from tandem.device.parallel import ParallelGroups
from tandem.host.probe_cache import ProbeCache
from tandem.kernels.selftest.compare import describe

_UNTIMEABLE = 1e6
"""Seconds, for a right candidate whose timing raised, as when it cannot be captured: any other is preferred."""


@dataclass(frozen=True)
class Candidate:
    name: str
    check: Callable[[], str]
    """Raises if the result is wrong; otherwise says how close it was."""
    seconds: Callable[[], float]
    fallback: bool = False
    """It is tried only if every other but the reference has failed."""


class Autotuner:
    def __init__(
        self,
        accelerator: Accelerator,
        groups: ParallelGroups,
        cache: ProbeCache,
        disabled: dict[str, str],
        report: Callable[[Progress], None],
    ) -> None:
        self._accelerator = accelerator
        self._groups = groups
        self._cache = cache
        self._disabled = disabled
        self._report = report
        self._selected: dict[str, str] = {}
        self._verdicts: dict[tuple[str, str], CheckResult] = {}
        self._times: dict[tuple[str, str], float] = {}
        self.checks: list[CheckResult] = []

    def select(self, subject: str, context: str, candidates: list[Candidate]) -> int:
        """Every rank of the stage calls this at the same point, and gets the index of its winner.

        `subject` is a kind of work and perhaps a shape: `decode int4 product [5120 x 8704]`. Ranks with the same kind
        choose alike, whatever their shapes. The last candidate is the reference, which needs no check. `context` is
        whatever else decides the result.
        """
        key = f"kernel {subject} {context} {[candidate.name for candidate in candidates if not candidate.fallback]}"
        winner = self._selected.get(key) or self._recall(key, subject, candidates)
        votes = {tuple(vote) for vote in self._groups.all_gather_object([_kind(subject), winner])}
        unanimous = len(votes) == len({kind for kind, _ in votes}) and all(name for _, name in votes)
        if winner is None or not unanimous:
            winner = self._race(key, subject, candidates)
            if len(candidates) > 1:
                self._remember(key, winner)
        self._selected[key] = winner
        return [candidate.name for candidate in candidates].index(winner)

    def _recall(self, key: str, subject: str, candidates: list[Candidate]) -> str | None:
        """An earlier start's winner. Only the race is skipped: the winner is checked again at every start.

        So are the candidates that failed then, since a compiler or a driver may have been installed meanwhile.
        """
        *rivals, reference = candidates
        if not rivals:
            return reference.name
        earlier = self._cache.get(key)
        winner = next((candidate for candidate in candidates if candidate.name == earlier), None)
        if winner is None or not (winner is reference or self._check(key, subject, winner, remembered=True)):
            return None
        failed = {title for title, _ in self._cache.get(f"{key} failures") or []}
        retried = [self._check(key, subject, rival) for rival in rivals if f"{subject}: {rival.name}" in failed]
        return None if any(retried) else winner.name

    def _remember(self, key: str, winner: str) -> None:
        failures = [check for (raced, _), check in self._verdicts.items() if raced == key and not check.passed]
        self._cache.put(f"{key} failures", [[check.subject, check.detail] for check in failures])
        timed = all(seconds < _UNTIMEABLE for (raced, _), seconds in self._times.items() if raced == key)
        self._cache.put(key, winner if timed else None)

    def _race(self, key: str, subject: str, candidates: list[Candidate]) -> str:
        *rivals, reference = candidates
        for with_fallbacks in (False, True):
            entrants = [rival for rival in rivals if with_fallbacks or not rival.fallback]
            right = [rival for rival in entrants if self._check(key, subject, rival)]
            times = {rival.name: self._time(key, subject, rival, _trial(subject, rival)) for rival in right}
            # Timing the reference can only crash a card by capturing it.
            times[reference.name] = self._time(key, subject, reference, GRAPHS) if right else 0.0
            gathered = self._groups.all_gather_object([_kind(subject), times])
            tables = [table for kind, table in gathered if kind == _kind(subject)]
            worst = {one.name: max(table.get(one.name, math.inf) for table in tables) for one in candidates}
            if all(self._groups.all_gather_object(any(worst[rival.name] < _UNTIMEABLE for rival in rivals))):
                break
        return min(worst, key=worst.__getitem__)

    def _check(self, key: str, subject: str, candidate: Candidate, remembered: bool = False) -> bool:
        if (key, candidate.name) not in self._verdicts:
            self._verdicts[key, candidate.name] = self._run_check(subject, candidate, remembered)
            self.checks.append(self._verdicts[key, candidate.name])
        return self._verdicts[key, candidate.name].passed

    def _run_check(self, subject: str, candidate: Candidate, remembered: bool) -> CheckResult:
        title, trial = f"{subject}: {candidate.name}", _trial(subject, candidate)
        if trial in self._disabled:
            return CheckResult(title, False, self._disabled[trial], remembered=True)
        self._report(Progress(f"checking {subject}", under_test=trial))
        try:
            verdict = CheckResult(title, True, candidate.check(), remembered)
        except Exception as error:
            self._accelerator.synchronize()  # raises if the fault has taken the card with it, and the trial is disabled
            verdict = CheckResult(title, False, describe(error))
        self._report(Progress(f"checking {subject}"))
        return verdict

    def _time(self, key: str, subject: str, candidate: Candidate, trial: str) -> float:
        if (key, candidate.name) not in self._times:
            self._report(Progress(f"timing {subject}", under_test=trial))
            try:
                self._times[key, candidate.name] = candidate.seconds()
            except Exception as error:
                self._accelerator.synchronize()
                self._times[key, candidate.name] = _UNTIMEABLE
                self.checks.append(CheckResult(f"{subject}: {candidate.name} in a graph", False, describe(error)))
            self._report(Progress(f"timing {subject}"))
        return self._times[key, candidate.name]


def _kind(subject: str) -> str:
    return subject.partition(" [")[0]


def _trial(subject: str, candidate: Candidate) -> str:
    """Without the shape: a kernel that crashed a card at one shape is not tried at the next."""
    return f"kernel {_kind(subject)}: {candidate.name}"
