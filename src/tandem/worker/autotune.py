"""Chooses one kernel for each job: every candidate takes a self-test on this card, and the fastest correct one serves.

The ranks of a pipeline stage choose together, for two reasons. Work that all ranks repeat must give the same bits on
each rank. And a step is as slow as its slowest rank, so a candidate's time is its worst time on any rank.

The winner is stored in the start-up records. A later start repeats the winner's self-test, but skips the benchmark.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from tandem.contracts.components import GRAPHS, Component, KernelCandidate, KernelKey
from tandem.contracts.deployment import CheckResult
from tandem.contracts.messages import Progress
from tandem.device.accelerator import Accelerator
from tandem.device.parallel import ParallelGroups
from tandem.host.probe_cache import ProbeCache
from tandem.kernels.selftest.compare import describe

_UNTIMEABLE = 1e6
"""The seconds given to a correct candidate that raised while it was timed, so that any timed candidate beats it."""


@dataclass(frozen=True)
class Candidate:
    """One backend's kernel for a job, with the functions that test and time it."""

    name: str
    check: Callable[[], str]
    """Runs the self-test. Raises if the result is wrong; otherwise describes how close the result was."""
    seconds: Callable[[], float]
    """Times the kernel."""
    fallback: bool = False
    """A fallback is tried only when all other candidates, apart from the reference, have failed."""


class _Record(msgspec.Struct, frozen=True):
    """The outcome of one benchmark, as the start-up records store it."""

    winner: str | None = None
    failed: list[str] = []
    """The candidates that failed their self-test."""


@dataclass
class _Job:
    """What this start has learnt about one job. Many layers have the same job, and share these results."""

    key: KernelKey
    record_name: str
    winner: str | None = None
    passed: dict[str, bool] = field(default_factory=dict)
    """The self-test's result, by candidate name."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The benchmark's result, by candidate name."""

    @property
    def kind(self) -> str:
        """Identify the job to the other ranks. The shape is left out, because ranks' shares may differ in size."""
        return msgspec.json.encode(self.key.without_shape()).decode()


class Autotuner:
    """Tests and times a rank's candidate kernels, and agrees on each winner with the other ranks of the stage."""

    def __init__(
        self,
        accelerator: Accelerator,
        groups: ParallelGroups,
        cache: ProbeCache,
        disabled: dict[Component, str],
        report: Callable[[Progress], None],
    ) -> None:
        self._accelerator = accelerator
        self._groups = groups
        self._cache = cache
        self._disabled = disabled
        self._report = report
        self._jobs: dict[str, _Job] = {}
        self.checks: list[CheckResult] = []

    def select(self, key: KernelKey, context: str, candidates: list[Candidate]) -> int:
        """Return the index of the candidate that will serve. Every rank of the stage must call this at the same point.

        Ranks whose keys differ only in shape get the same winner. The last candidate must be the reference, which
        takes no self-test. `context` holds anything else that the result depends on, such as data types.
        """
        first_tier = [candidate.name for candidate in candidates if not candidate.fallback]
        record_name = msgspec.json.encode(["kernel", key, context, first_tier]).decode()
        job = self._jobs.setdefault(record_name, _Job(key, record_name))
        winner = job.winner or self._recall(job, candidates)
        ranks_agree = self._ranks_agree(job, winner)
        if winner is None or not ranks_agree:
            winner = self._benchmark(job, candidates)
            if len(candidates) > 1:
                self._remember(job, winner)
        job.winner = winner
        return [candidate.name for candidate in candidates].index(winner)

    def _ranks_agree(self, job: _Job, winner: str | None) -> bool:
        """Return True if every rank has a winner, and all ranks with the same kind of job have the same winner."""
        winners: dict[str, str] = {}
        for kind, name in self._groups.all_gather_object([job.kind, winner]):
            if name is None or winners.setdefault(kind, name) != name:
                return False
        return True

    def _recall(self, job: _Job, candidates: list[Candidate]) -> str | None:
        """Return the winner of an earlier start, or None if the candidates must be benchmarked again.

        The winner must pass its self-test again. The candidates that failed at that start are tested again too,
        because the user may have installed a compiler or a driver since then.
        """
        *optimized, reference = candidates
        if not optimized:
            return reference.name
        try:
            record = msgspec.convert(self._cache.get(job.record_name), _Record)
        except msgspec.ValidationError:
            return None
        winner = next((candidate for candidate in candidates if candidate.name == record.winner), None)
        if winner is None:
            return None
        if winner is not reference and not self._passes(job, winner, remembered=True):
            return None
        repaired = [one for one in optimized if one.name in record.failed and self._passes(job, one)]
        return None if repaired else winner.name

    def _remember(self, job: _Job, winner: str) -> None:
        """Store the outcome. If a candidate could not be timed, store no winner, so that the next start tries again."""
        all_timed = all(seconds < _UNTIMEABLE for seconds in job.seconds.values())
        failed = [name for name, passed in job.passed.items() if not passed]
        self._cache.put(job.record_name, msgspec.to_builtins(_Record(winner if all_timed else None, failed)))

    def _benchmark(self, job: _Job, candidates: list[Candidate]) -> str:
        """Return the name of the fastest candidate that is correct on every rank."""
        *optimized, reference = candidates
        first_tier = [candidate for candidate in optimized if not candidate.fallback]
        seconds = self._worst_seconds(job, first_tier, reference)
        found_one = any(seconds[candidate.name] < _UNTIMEABLE for candidate in first_tier)
        # Timing is a collective, so all ranks try the fallbacks if any rank needs them.
        if not all(self._groups.all_gather_object(found_one)):
            seconds = self._worst_seconds(job, optimized, reference)
        return min(seconds, key=seconds.__getitem__)

    def _worst_seconds(self, job: _Job, optimized: list[Candidate], reference: Candidate) -> dict[str, float]:
        """Return each candidate's time on its slowest rank. The time is infinite if it failed on any rank."""
        correct = [candidate for candidate in optimized if self._passes(job, candidate)]
        own = {one.name: self._time(job, one, KernelCandidate(job.key, one.name).without_shape()) for one in correct}
        # The reference is plain PyTorch. If the card crashes while the reference is timed, graph capture is the cause.
        own[reference.name] = self._time(job, reference, under_test=GRAPHS) if correct else 0.0
        by_rank = [times for kind, times in self._groups.all_gather_object([job.kind, own]) if kind == job.kind]
        return {one.name: max(times.get(one.name, math.inf) for times in by_rank) for one in (*optimized, reference)}

    def _passes(self, job: _Job, candidate: Candidate, remembered: bool = False) -> bool:
        """Return whether the candidate passes its self-test, which runs only once for each job."""
        if candidate.name not in job.passed:
            result = self._self_test(job, candidate, remembered)
            job.passed[candidate.name] = result.passed
            self.checks.append(result)
        return job.passed[candidate.name]

    def _self_test(self, job: _Job, candidate: Candidate, remembered: bool) -> CheckResult:
        subject = KernelCandidate(job.key, candidate.name)
        under_test = subject.without_shape()
        if under_test in self._disabled:
            return CheckResult(subject, False, self._disabled[under_test], remembered=True)
        self._report(Progress(f"checking {job.key}", under_test=under_test))
        try:
            result = CheckResult(subject, True, candidate.check(), remembered)
        except Exception as error:
            # If the fault broke the card, this raises and the worker exits. The supervisor then disables the kernel.
            self._accelerator.synchronize()
            result = CheckResult(subject, False, describe(error))
        self._report(Progress(f"checking {job.key}"))
        return result

    def _time(self, job: _Job, candidate: Candidate, under_test: Component) -> float:
        """Return the candidate's time, which is measured only once for each job. A crash disables `under_test`."""
        if candidate.name in job.seconds:
            return job.seconds[candidate.name]
        self._report(Progress(f"timing {job.key}", under_test=under_test))
        try:
            job.seconds[candidate.name] = candidate.seconds()
        except Exception as error:
            self._accelerator.synchronize()
            job.seconds[candidate.name] = _UNTIMEABLE
            subject = KernelCandidate(job.key, candidate.name)
            self.checks.append(CheckResult(subject, False, f"in a graph, {describe(error)}"))
        self._report(Progress(f"timing {job.key}"))
        return job.seconds[candidate.name]
