"""Compares a soak's log with the other files in its folder, to notice a log that has lost its end.

The log's checksums cannot show that, because the start of a sound log is also a sound log.
"""

from pathlib import Path

import msgspec

from tandem.qualify.reports import formats


class _Count(msgspec.Struct):
    """The start and the faults of one count in soak.json. The current count lists the earlier ones."""

    since: str
    faults: dict[str, int]
    earlier_counts: list["_Count"] = []


class _Report(msgspec.Struct):
    """The part of soak.json that the comparison needs."""

    soak: _Count


class _IncidentFile(msgspec.Struct):
    """The part of an incident's file that the comparison needs."""

    at: str


def file_with_unlogged_incident(folder: Path, log_began: str, logged_incidents: int) -> Path | None:
    """Return a file that records more incidents than the log has, or None.

    Files from before `log_began` belong to an earlier log that was deleted, and are ignored.
    """
    report = folder / "soak.json"
    if formats.holds(report, "soak"):
        current = formats.load(report, "soak", _Report).soak
        counts = [*current.earlier_counts, current]
        if counts[0].since == log_began and sum(sum(count.faults.values()) for count in counts) > logged_incidents:
            return report
    for path in sorted(folder.glob("incidents/*.json")):
        number = path.name.partition("-")[0]
        is_unlogged = number.isdecimal() and int(number) > logged_incidents and formats.holds(path, "incident")
        if is_unlogged and formats.load(path, "incident", _IncidentFile).at >= log_began:
            return path
    return None
