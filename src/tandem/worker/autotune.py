"""Choosing among candidate kernels: each is proved on this card, and the fastest of the right ones serves."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tandem.contracts.deployment import CheckResult
from tandem.contracts.messages import Progress
from tandem.device.accelerator import Accelerator
from tandem.device.parallel import ParallelGroups
from tandem.host.probe_cache import ProbeCache

_REFERENCE_HANDICAP = 1.5
"""Our kernels give a row the same result in any batch, and the library's do not: it must win clearly."""
_REFERENCE_MARGIN_SECONDS = 1e-5


class WrongResultError(Exception):
    pass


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
        self.checks: list[CheckResult] = []

    def select(self, subject: str, context: str, candidates: list[Candidate], together: bool) -> int:
        """The last entrant is the reference, which needs no proof. `context` is whatever else decides the result.

        `together` makes the stage's ranks choose alike. Work that they all repeat must agree to the last bit.
        """
        if len(candidates) == 1:
            return 0
        agree = self._groups.all_max if together else list
        names = [candidate.name for candidate in candidates]
        key = f"kernel {subject} {context} {names}"
        earlier = self._cache.get(key)
        recalled = names.index(earlier) if earlier in names else -1
        highest, lowest = agree([recalled, -recalled])
        # Only the race is skipped: the winner is proved again at every start.
        if highest == -lowest >= 0:
            right = recalled == len(candidates) - 1 or self._check(subject, candidates[recalled], remembered=True)
            if not agree([not right])[0]:
                self._recall_failures(key)
                return recalled

        num_verified = len(self.checks)
        times = [self._time(subject, e) if self._check(subject, e) else math.inf for e in candidates[:-1]]
        rivals = not all(map(math.isinf, times))
        times = agree([*times, self._handicapped(candidates[-1]) if rivals else 0.0])
        best = times.index(min(times))
        self._cache.put(key, names[best])
        self._cache.put(f"{key} failures", [[p.subject, p.detail] for p in self.checks[num_verified:] if not p.passed])
        return best

    def _handicapped(self, reference: Candidate) -> float:
        return reference.seconds() * _REFERENCE_HANDICAP + _REFERENCE_MARGIN_SECONDS

    def _check(self, subject: str, candidate: Candidate, remembered: bool = False) -> bool:
        title, trial = f"{subject}: {candidate.name}", _trial(subject, candidate)
        if trial in self._banned:
            self.checks.append(CheckResult(title, False, self._banned[trial], remembered=True))
            return False
        self._report(Progress(f"proving {subject}", trial=trial))
        try:
            self.checks.append(CheckResult(title, True, candidate.check(), remembered))
        except Exception as error:
            self._accelerator.synchronize()  # raises if the fault has taken the card with it, and the trial is banned
            self.checks.append(CheckResult(title, False, describe(error)))
        self._report(Progress(f"proving {subject}"))
        return self.checks[-1].passed

    def _time(self, subject: str, candidate: Candidate) -> float:
        self._report(Progress(f"timing {subject}", trial=_trial(subject, candidate)))
        seconds = candidate.seconds()
        self._report(Progress(f"timing {subject}"))
        return seconds

    def _recall_failures(self, key: str) -> None:
        for subject, detail in self._cache.get(f"{key} failures") or []:
            self.checks.append(CheckResult(subject, False, detail, remembered=True))


def describe(error: Exception) -> str:
    """One line. A compiler's message ends with the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    cause = lines[-1][:300] if lines else ""
    return cause if isinstance(error, WrongResultError) else f"{type(error).__name__}: {cause}"


def _trial(subject: str, candidate: Candidate) -> str:
    """Without the shape: a kernel that crashed a card at one shape is not tried at the next."""
    return f"kernel {subject.partition(' [')[0]}: {candidate.name}"
