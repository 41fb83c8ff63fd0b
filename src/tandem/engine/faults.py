"""Works out what went wrong with the workers, from their last reports and their exit codes."""

import re
import signal
from dataclasses import dataclass
from itertools import zip_longest

from tandem.contracts.components import Component
from tandem.contracts.messages import Failure, Progress, Ready
from tandem.contracts.step import StepOutput
from tandem.errors import TandemError

_KILLED_EXIT_CODES = (-9, -15, 1, 9, 15, 0xFFFFFFFF, 0xC000013A)
"""The codes for SIGKILL and SIGTERM, and Windows's codes for taskkill, os.kill, Stop-Process and a closed console."""
_SHORTAGE = re.compile(
    r"out.?of.?(\w+.)?(memory|resources)|MemoryError|bad_alloc|can(not|'t) (allocate|assign|start new thread)"
    r"|too many open files|address already in use|no space left|temporarily unavailable|paging file|buffer space",
    re.IGNORECASE,
)


class ShortageError(TandemError):
    """The workers cannot start for lack of memory or another resource, which may become free later."""


@dataclass(frozen=True)
class Fault:
    """Why a worker group must be replaced, and what that implies for the restart."""

    reason: str
    """The cause, in one line."""
    error_output: str = ""
    permanent: bool = False
    """Whether another start would fail in the same way, as when the model does not fit."""
    under_test: Component | None = None
    """The component that the failed rank was testing at start-up, if any."""
    crash_score: int = 2
    """What the running requests add to their crash scores: 0 if no request can be the cause, and at most 2."""
    shortage: bool = False
    """Whether memory, files, ports or threads ran out, so waiting may help."""
    weights_changed: bool = False
    """Whether the canary's checksum found that the weights in memory have changed."""
    polling_timeout: bool = False
    """Whether a card on the `shm-polling` link stopped waiting for another rank."""
    ranks: tuple[int, ...] = ()
    """The ranks that failed or disagree. It is empty after a hung step, where only the stacks show the rank."""

    def __str__(self) -> str:
        return f"{self.reason}\n{self.error_output}".rstrip()


@dataclass
class RankStatus:
    """What the front end knows about one rank's process."""

    rank: int
    progress: Progress | None = None
    ready: Ready | None = None
    failure: Failure | None = None
    exit_code: int | None = None
    output: str = ""

    @property
    def under_test(self) -> Component | None:
        """Return the component that the rank is testing, if the rank is still starting."""
        return self.progress.under_test if self.progress and not self.ready else None


def diagnose(failed: list[RankStatus]) -> Fault:
    """Find the cause among the ranks that failed, which are given in the order in which their failures were noticed.

    When one rank dies, the other ranks fail on their links to it, and their reports may arrive first. So a rank that
    died without a report is a likelier cause than a rank that reported an ordinary error.
    """
    for status in failed:
        if status.failure and status.failure.permanent:
            message = status.failure.message
            return Fault(message, permanent=True, shortage=_mentions_shortage(message), ranks=(status.rank,))
    for status in failed:
        if not status.failure:
            return _fault_from_exit(status)
    return _fault_from_report(failed[0])


def _fault_from_exit(status: RankStatus) -> Fault:
    # A kill or a lost connection usually has an outside cause, so the requests get only half the crash score.
    from_outside = status.exit_code is None or status.exit_code in _KILLED_EXIT_CODES
    return Fault(
        f"rank {status.rank} {_describe_exit(status.exit_code)}",
        status.output,
        under_test=status.under_test,
        crash_score=1 if from_outside else 2,
        # Linux sends SIGKILL when memory runs out.
        shortage=status.exit_code == -9 or _mentions_shortage(status.output),
        ranks=(status.rank,),
    )


def _fault_from_report(status: RankStatus) -> Fault:
    assert status.failure is not None
    message = status.failure.message
    lines = message.strip().splitlines() or [""]
    summary = lines[-1] if lines[0].startswith("Traceback") else lines[0]
    weights_changed = summary.startswith("WeightsChangedError")
    return Fault(
        f"rank {status.rank} failed: {summary}",
        message if len(lines) > 1 else status.output,
        under_test=status.under_test,
        crash_score=0 if weights_changed else 2,
        shortage=_mentions_shortage(message),
        weights_changed=weights_changed,
        polling_timeout=summary.startswith("PollingTimeoutError"),
        ranks=(status.rank,),
    )


def _mentions_shortage(text: str) -> bool:
    return _SHORTAGE.search(text) is not None


def stalled(ranks: list[RankStatus], seconds: float) -> Fault:
    """Describe a start in which no rank has reported progress for `seconds`.

    Ranks wait for each other while they start, so any rank that is not ready may be the one that hangs. Ranks that are
    testing a component are the likeliest.
    """
    suspects = [status for status in ranks if status.under_test] or [status for status in ranks if not status.ready]
    doing = [f"rank {one.rank} ({one.progress.activity if one.progress else 'starting'})" for one in suspects]
    under_test = suspects[0].under_test if suspects else None
    return Fault(
        f"{' or '.join(doing)} hung for {seconds:.0f} s",
        under_test=under_test,
        ranks=tuple(one.rank for one in suspects),
    )


def changed_weights(first: list[list[tuple[str, int]]], now: list[list[tuple[str, int]]], folder: str) -> Fault | None:
    """Return a fault if a restart loaded other weights than the first start did.

    `first` and `now` hold each rank's `Ready.weights`, which are pairs of a file and a checksum.
    """
    files = {
        file or folder
        for before, after in zip(first, now, strict=True)
        for (_, expected), (file, found) in zip_longest(before, after, fillvalue=("", None))
        if found != expected
    }
    if not files:
        return None
    names = ", ".join(sorted(files)[:3])
    if len(files) > 3:
        names += f" and {len(files) - 3} more files"
    return Fault(
        f"the weights read from {names} are not those that the server started with. "
        "Put the original back, or start the server again to serve the new ones"
    )


def disagreement(outputs: dict[int, StepOutput]) -> Fault | None:
    """Return a fault if the ranks' outputs for one step differ. `outputs` is keyed by rank."""
    first, *others = outputs
    for rank in others:
        if _decisions(outputs[rank]) != _decisions(outputs[first]):
            return Fault(
                f"ranks {first} and {rank} disagree on a step's tokens or drafts",
                crash_score=1,
                ranks=(first, rank),
            )
    return None


def _decisions(output: StepOutput) -> tuple[object, ...]:
    """Return the parts of an output that later steps depend on. Log-probabilities are not among them."""
    return output.step, [(one.finite, one.tokens, one.drafts) for one in output.outputs]


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "lost its connection"
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
