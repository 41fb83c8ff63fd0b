"""What went wrong with the workers, worked out from what each of them last did."""

import re
import signal
from dataclasses import dataclass
from itertools import zip_longest

from tandem.contracts.components import Component
from tandem.contracts.messages import Failure, Progress, Ready
from tandem.contracts.step import StepOutput
from tandem.errors import TandemError

_KILLED = (-9, -15, 1, 9, 15, 0xFFFFFFFF, 0xC000013A)
"""SIGKILL and SIGTERM; then Windows's codes for taskkill, os.kill, Stop-Process and a closed console."""
_SHORTAGE = re.compile(
    r"out.?of.?(\w+.)?(memory|resources)|MemoryError|bad_alloc|can(not|'t) (allocate|assign|start new thread)"
    r"|too many open files|address already in use|no space left|temporarily unavailable|paging file|buffer space",
    re.IGNORECASE,
)


class ShortageError(TandemError):
    """The workers cannot start for lack of something that may come back."""


@dataclass(frozen=True)
class Fault:
    reason: str
    """One line."""
    error_output: str = ""
    permanent: bool = False
    trial: Component | None = None
    crash_score: int = 2
    """How strongly this points at the requests that were running."""
    shortage: bool = False
    """Memory, files, ports or threads ran out, so waiting may help."""
    weights_changed: bool = False
    """In memory, as the canary's checksum found."""
    wrong_results: bool = False
    """The workers went on computing, but wrongly, so nothing recent that they made can be trusted."""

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
    def trial(self) -> Component | None:
        return self.progress.under_test if self.progress and not self.ready else None


def diagnose(failed: list[RankStatus]) -> Fault:
    """`failed` are in the order that their failure was noticed.

    When one rank goes, the others fail on their links to it, and may be heard first. Those have time for error output.
    """
    status = min(failed, key=lambda one: 1 if one.failure is None else 0 if one.failure.permanent else 2)
    if failure := status.failure:
        shortage = bool(_SHORTAGE.search(failure.message))
        if failure.permanent:
            return Fault(failure.message, permanent=True, shortage=shortage)
        lines = failure.message.strip().splitlines() or [""]
        error_output = failure.message if len(lines) > 1 else status.output
        summary = lines[-1] if lines[0].startswith("Traceback") else lines[0]
        changed = summary.startswith("WeightsChangedError")
        reason = f"rank {status.rank} failed: {summary}"
        return Fault(reason, error_output, False, status.trial, 0 if changed else 2, shortage, changed, changed)
    # A kill mostly comes from outside, so it says less about the requests. Linux also kills when memory runs out.
    crash_score = 1 if status.exit_code in (*_KILLED, None) else 2
    shortage = status.exit_code == -9 or bool(_SHORTAGE.search(status.output))
    reason = f"rank {status.rank} {_ending(status.exit_code)}"
    return Fault(reason, status.output, False, status.trial, crash_score, shortage)


def stalled(ranks: list[RankStatus], seconds: float) -> Fault:
    """Ranks wait for each other while they start, so any that is not ready may be the one that hangs."""
    unready = [status for status in ranks if status.trial] or [status for status in ranks if not status.ready]
    doing = [f"rank {one.rank} ({one.progress.activity if one.progress else 'starting'})" for one in unready]
    return Fault(f"{' or '.join(doing)} hung for {seconds:.0f} s", trial=unready[0].trial if unready else None)


def changed_weights(first: list[list[tuple[str, int]]], now: list[list[tuple[str, int]]], folder: str) -> Fault | None:
    """Both hold each rank's `Ready.weights`."""
    files = {
        file or folder
        for before, after in zip(first, now, strict=True)
        for (_, expected), (file, found) in zip_longest(before, after, fillvalue=("", None))
        if found != expected
    }
    if not files:
        return None
    names = ", ".join(sorted(files)[:3]) + (f" and {len(files) - 3} more files" if len(files) > 3 else "")
    return Fault(
        f"the weights read from {names} are not those that the server started with. "
        "Put the original back, or start the server again to serve the new ones"
    )


def disagreement(outputs: dict[int, StepOutput]) -> Fault | None:
    """`outputs` are by rank. Log-probabilities are left out: no later step builds on them."""
    (first, expected), *others = (
        (rank, (output.step, [(one.finite, one.tokens, one.drafts) for one in output.outputs]))
        for rank, output in outputs.items()
    )
    for rank, found in others:
        if found != expected:
            return Fault(
                f"ranks {first} and {rank} disagree on a step's tokens or drafts", crash_score=1, wrong_results=True
            )
    return None


def _ending(code: int | None) -> str:
    if code is None:
        return "lost its connection"
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
