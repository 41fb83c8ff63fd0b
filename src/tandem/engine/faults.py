"""What went wrong with the workers, worked out from what each of them last did."""

import signal
from dataclasses import dataclass

from tandem.contracts.messages import Failure, Progress, Ready
from tandem.contracts.step import StepOutput

_KILLED = -9


@dataclass(frozen=True)
class Fault:
    reason: str
    """One line."""
    error_output: str = ""
    permanent: bool = False
    trial: str | None = None
    crash_score: int = 2
    """How strongly this points at the requests that were running."""

    def __str__(self) -> str:
        return f"{self.reason}\n{self.error_output}".rstrip()


@dataclass
class RankStatus:
    rank: int
    progress: Progress | None = None
    ready: Ready | None = None
    failure: Failure | None = None
    exit_code: int | None = None
    output: str = ""

    @property
    def trial(self) -> str | None:
        return self.progress.trial if self.progress and not self.ready else None


def diagnose(failed: list[RankStatus]) -> Fault:
    """`failed` are in the order that their failure was noticed.

    When one rank goes, the others fail on their links to it, and may be heard first. Those have time for error output.
    """
    status = min(failed, key=lambda one: 1 if one.failure is None else 0 if one.failure.permanent else 2)
    if failure := status.failure:
        if failure.permanent:
            return Fault(failure.message, permanent=True)
        lines = failure.message.strip().splitlines() or [""]
        error_output = failure.message if len(lines) > 1 else status.output
        summary = lines[-1] if lines[0].startswith("Traceback") else lines[0]
        return Fault(f"rank {status.rank} failed: {summary}", error_output, trial=status.trial)
    # SIGKILL mostly comes from outside, so it says less about the requests.
    crash_score = 1 if status.exit_code in (_KILLED, None) else 2
    return Fault(f"rank {status.rank} {_ending(status.exit_code)}", status.output, False, status.trial, crash_score)


def disagreement(outputs: dict[int, StepOutput]) -> Fault | None:
    """`outputs` are by rank. Log-probabilities are left out: no later step builds on them."""
    (first, expected), *others = (
        (rank, (output.step, [(one.finite, one.tokens, one.drafts) for one in output.outputs]))
        for rank, output in outputs.items()
    )
    for rank, found in others:
        if found != expected:
            return Fault(f"ranks {first} and {rank} disagree on a step's tokens or drafts", crash_score=1)
    return None


def _ending(code: int | None) -> str:
    if code is None:
        return "lost its connection"
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
