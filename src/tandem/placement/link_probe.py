"""Proves the device link (NCCL or XCCL) in disposable processes before a server depends on it.

Whether two cards can exchange data depends on the board, the kernel and the driver. A link that cannot may corrupt
sums silently, hang, or freeze the machine, so each attempt is recorded before it starts.
"""

import json
import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tandem.contracts.deployment import Card, Proof
from tandem.host.env import link_variables, rank_environment
from tandem.host.isolated import Job, run_jobs
from tandem.host.probe_cache import HOW_TO_FORGET, Records
from tandem.settings import FloatName

TIMEOUT_SECONDS = 90.0
"""For each part of a trial; the first exchange includes building the link's kernels."""

log = logging.getLogger(__name__)


class Trial(Struct, frozen=True):
    link: Literal["device", "host"]
    tp_size: int
    hidden_size: int
    dtype: FloatName
    graphs: bool = False
    """Exchanges are also captured in a graph, whose replays alternate with eager ones."""


class Order(Struct, frozen=True):
    """For one process of a trial."""

    trial: Trial
    rank: int
    ranks: int
    kind: str
    rendezvous_file: str


class Finding(Struct, frozen=True):
    trouble: str | None = None
    latency_us: float | None = None
    """Of one decode step's all-reduce."""
    gigabytes_per_second: float | None = None
    """Of a prefill chunk's all-reduce."""
    remembered: bool = False

    def proof(self, subject: str) -> Proof:
        if self.trouble:
            cure = f" (remembered; {HOW_TO_FORGET})" if self.remembered else ""
            return Proof(subject, False, self.trouble + cure, self.remembered)
        speed = f"{self.latency_us:.0f} us for a decode step's sum, {self.gigabytes_per_second:.2f} GB/s in prefill"
        return Proof(subject, True, speed, self.remembered)


def device_link_obstacle(cards: Sequence[Card]) -> str | None:
    """Why these ranks have no device link to try."""
    if cards[0].kind == "cpu":
        return "CPU ranks have no device link"
    if sys.platform == "win32":
        return "Windows has no device link"
    if len({card.device for card in cards}) < len(cards):
        return "ranks that share a card cannot use the device link"
    return None


def probe_link(cards: Sequence[Card], trial: Trial) -> Finding:
    """The remembered result of `trial` on these cards under today's link settings, else a fresh one."""
    records = Records(cards)
    variables = link_variables(rank_environment(cards[0], 0, len(cards)))
    name = "link " + json.dumps([msgspec.to_builtins(trial), [card.device for card in cards], variables])
    if (earlier := _recall(records, name)) is not None:
        return replace(earlier, remembered=True)
    log.info("Trying the %s link%s", trial.link, " inside graphs" if trial.graphs else "")
    records.put(name, msgspec.to_builtins(Finding("an earlier probe never finished, and may have wedged a card")))
    try:
        finding = run_trial(cards, trial)
    except BaseException:  # Such as Ctrl-C, which says nothing about the link.
        records.put(name, None)
        raise
    card_was_busy = "out of memory" in (finding.trouble or "").lower()
    records.put(name, None if card_was_busy else msgspec.to_builtins(finding))
    return finding


def run_trial(cards: Sequence[Card], trial: Trial) -> Finding:
    with tempfile.TemporaryDirectory(prefix="tandem-", ignore_cleanup_errors=True) as scratch:
        file = str(Path(scratch, "rendezvous"))
        jobs = [
            Job(
                "tandem.probes.collectives",
                msgspec.to_builtins(Order(trial, rank, len(cards), card.kind, file)),
                rank_environment(card, rank, len(cards)),
            )
            for rank, card in enumerate(cards)
        ]
        endings = run_jobs(jobs, TIMEOUT_SECONDS, together=True)
    # A rank reports the name of each part as it begins, and a Finding at the end.
    findings = [msgspec.convert(end.reports[-1], Finding) for end in endings if _has_finding(end.reports)]
    if wrong := [finding for finding in findings if finding.trouble]:
        return wrong[0]
    for rank, ending in enumerate(endings):
        if ending.trouble or not (_has_finding(ending.reports) or any(other.trouble for other in endings)):
            part = next((report for report in reversed(ending.reports) if isinstance(report, str)), "starting")
            return Finding(f"rank {rank} {ending.trouble or 'stopped'} while {part}")
    return findings[0]


def _has_finding(reports: list[object]) -> bool:
    return bool(reports) and isinstance(reports[-1], dict)


def _recall(records: Records, name: str) -> Finding | None:
    try:
        finding = msgspec.convert(records.get(name), Finding)
    except msgspec.ValidationError:
        return None
    return finding if finding.trouble or None not in (finding.latency_us, finding.gigabytes_per_second) else None
