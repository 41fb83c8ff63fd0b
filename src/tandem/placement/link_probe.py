"""Checks and times a link in isolated processes before a server depends on it.

Whether two cards can exchange data depends on the board, the kernel and the driver. A link that cannot may corrupt
sums silently, hang, or freeze the machine, so each attempt is recorded before it starts. A link that could not run
because software is missing is not recorded, so installing that software is enough.
"""

import contextlib
import json
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence

import msgspec
from filelock import FileLock
from msgspec import Struct, field
from msgspec.structs import replace

from tandem.contracts.deployment import CheckResult, DeviceInfo, Transport
from tandem.host.env import link_variables, rank_environment, with_xccl_setting
from tandem.host.isolated import IsolatedJob, run_jobs
from tandem.host.probe_cache import HOW_TO_FORGET, ProbeCache
from tandem.settings import FloatName

TIMEOUT_SECONDS = 90.0
"""The time limit for each part of a test. It is long because the first exchange builds the link's kernels."""
NEVER_FINISHED = "an earlier probe never finished, and may have wedged a card"
_NOT_INSTALLED = re.compile(
    r"shm-polling is not available|find (a )?C\S* compiler|ImportError|ModuleNotFoundError|cannot open shared object"
    r"|DLL load failed|Could not find module|doesn't have \w+ built in",
    re.IGNORECASE,
)
"""Matches the errors of a link that lacks software. Triton words a missing header in many ways, so any failure to build
the polling link counts."""
_COMPILERS = ("icpx", "cl", "clang++", "g++")
"""The C++ compilers that Intel's Triton looks for, unless CXX names one."""

log = logging.getLogger(__name__)


class LinkTest(Struct, frozen=True):
    """What one probe tests: a transport, the shapes to exchange, and the conditions."""

    link: Transport
    tp_size: int
    hidden_size: int
    dtype: FloatName
    graphs: bool = False
    """Whether to also capture exchanges in a graph, and alternate its replays with eager exchanges."""
    setting: str = "default"
    """One of `XCCL_SETTINGS`."""

    @property
    def subject(self) -> str:
        setting = "" if self.setting == "default" else f" ({self.setting})"
        graphs = " in graphs" if self.graphs else ""
        return f"{self.link} link{setting}{graphs}"


class LinkTestRank(Struct, frozen=True):
    """The arguments for one rank's process in a test."""

    test: LinkTest
    rank: int
    ranks: int
    kind: str
    folder: str
    """A temporary folder through which the ranks find each other."""


class LinkResult(Struct, frozen=True):
    """The result of a test: an error, or the link's measured speeds."""

    error: str | None = field(default=None, name="trouble")
    """Why the test failed. The key is `trouble` in the report that `tandem doctor` stores."""
    latency_us: float | None = None
    """The time of one all-reduce in a decode step."""
    gigabytes_per_second: float | None = None
    """The bandwidth of an all-reduce in a prefill."""
    remembered: bool = False
    gather_us: float | None = None
    """The time of the all-gather of logits in a decode step."""
    memory_gigabytes_per_second: float | None = None
    """How fast the card reads its own memory."""

    @property
    def lacks_software(self) -> bool:
        """Return whether the test failed only because a compiler or a library is not installed."""
        return _NOT_INSTALLED.search(self.error or "") is not None

    def check_result(self, subject: str) -> CheckResult:
        """Describe this result for `/status` and `tandem doctor`."""
        if self.error:
            hint = f" (remembered; {HOW_TO_FORGET})" if self.remembered else ""
            return CheckResult(subject, False, self.error + hint, self.remembered)
        speed = f"{self.latency_us:.0f} us for a decode step's sum, {self.gigabytes_per_second:.2f} GB/s in prefill"
        return CheckResult(subject, True, speed, self.remembered)


def device_link_obstacle(cards: Sequence[DeviceInfo]) -> str | None:
    """Return why these ranks cannot have a device link, or None if one is worth probing."""
    if cards[0].kind == "cpu":
        return "CPU ranks have no device link"
    if sys.platform == "win32":
        return "Windows has no device link"
    if len({card.device for card in cards}) < len(cards):
        return "ranks that share a card cannot use the device link"
    return None


def probe_link(cards: Sequence[DeviceInfo], test: LinkTest) -> LinkResult:
    """Return the result of `test` on these cards. The test runs only if no earlier start has recorded a result."""
    cache = ProbeCache(cards)
    with contextlib.ExitStack() as held:
        # Without the lock, a probe that another server is running would look like one that never finished.
        with contextlib.suppress(OSError):
            cache.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(cache.path / "link.lock", is_singleton=True))
        return _cached_or_run(cache, cards, test)


def _cached_or_run(cache: ProbeCache, cards: Sequence[DeviceInfo], test: LinkTest) -> LinkResult:
    variables = link_variables(_environment(cards, 0, test))
    # The record is keyed by the variables that the setting leads to, rather than by the setting's name.
    fields = {name: value for name, value in msgspec.to_builtins(test).items() if name != "setting"}
    name = "link " + json.dumps([fields, [card.device for card in cards], variables])
    if (earlier := _cached_result(cache, name)) is not None:
        return replace(earlier, remembered=True)
    log.info("Trying the %s", test.subject)
    cache.put(name, msgspec.to_builtins(LinkResult(NEVER_FINISHED)))
    try:
        link_result = run_link_test(cards, test)
    except BaseException:  # An interruption such as Ctrl-C says nothing about the link, so nothing is recorded.
        cache.put(name, None)
        raise
    card_was_busy = "out of memory" in (link_result.error or "").lower()
    cache.put(name, None if card_was_busy or link_result.lacks_software else msgspec.to_builtins(link_result))
    return link_result


def run_link_test(cards: Sequence[DeviceInfo], test: LinkTest) -> LinkResult:
    """Run a test in one disposable process for each rank, and return the first failure or else rank 0's result."""
    # Such a failure is not remembered, so finding it in new processes would slow every start.
    if test.link == "shm-polling" and cards[0].kind == "xpu" and not _has_compiler(_environment(cards, 0, test)):
        return LinkResult("shm-polling is not available (Triton needs a C++ compiler, and none is on the PATH)")
    with tempfile.TemporaryDirectory(prefix="tandem-", ignore_cleanup_errors=True) as scratch:
        jobs = [
            IsolatedJob(
                "tandem.probes.collectives",
                msgspec.to_builtins(LinkTestRank(test, rank, len(cards), card.kind, scratch)),
                _environment(cards, rank, test),
            )
            for rank, card in enumerate(cards)
        ]
        results = run_jobs(jobs, TIMEOUT_SECONDS, together=True)
    # A rank reports the name of each part as it begins, and a LinkResult at the end.
    link_results = [msgspec.convert(end.reports[-1], LinkResult) for end in results if _has_result(end.reports)]
    if wrong := [link_result for link_result in link_results if link_result.error]:
        return wrong[0]
    any_error = any(result.error for result in results)
    for rank, result in enumerate(results):
        # When one rank fails, the others are stopped. So a missing result is the cause only if no rank has an error.
        if result.error or (not any_error and not _has_result(result.reports)):
            part = next((report for report in reversed(result.reports) if isinstance(report, str)), "starting")
            return LinkResult(f"rank {rank} {result.error or 'stopped'} while {part}")
    return link_results[0]


def _environment(cards: Sequence[DeviceInfo], rank: int, test: LinkTest) -> dict[str, str]:
    return with_xccl_setting(rank_environment(cards[rank], rank, len(cards)), test.setting, cards[rank], cards)


def _has_compiler(environment: dict[str, str]) -> bool:
    names = (environment.get("CXX", ""), *_COMPILERS)
    return any(shutil.which(name, path=environment.get("PATH")) for name in names if name)


def _has_result(reports: list[object]) -> bool:
    return bool(reports) and isinstance(reports[-1], dict)


def _cached_result(cache: ProbeCache, name: str) -> LinkResult | None:
    """Return the recorded result of a test, or None if the record is missing or incomplete."""
    try:
        link_result = msgspec.convert(cache.get(name), LinkResult)
    except msgspec.ValidationError:
        return None
    has_figures = link_result.latency_us is not None and link_result.gigabytes_per_second is not None
    return link_result if link_result.error or has_figures else None
