"""Counts a run's draft tokens from the server's metrics, for the figures of tokens a step and acceptance."""

from collections.abc import Iterable

import msgspec

from tandem.qualify.client import Metrics
from tandem.qualify.reports.publish import number

COLUMNS = ("Tokens a step", "Drafts accepted")


class Drafts(msgspec.Struct):
    """What drafting gave during a run. A step is one stream's decode step, whether or not it had drafts."""

    steps: int
    drafted: int
    accepted: int


def drafts_between(before: Metrics, after: Metrics, output_tokens: int) -> Drafts | None:
    """Return the drafts between two scrapes, or None if the server does not count drafts or tokens."""
    rises = []
    for name in ("drafts", "draft_tokens", "accepted_tokens"):
        series = f"vllm:spec_decode_num_{name}_total"
        if (total := after.total(series)) is None:
            return None
        rises.append(int(total - (before.total(series) or 0)))
    if not before or not output_tokens or min(rises) < 0:
        return None
    drafting_steps, drafted, accepted = rises
    # Every step gives one token besides its accepted drafts. The server's own count leaves out steps with no drafts.
    return Drafts(steps=max(output_tokens - accepted, drafting_steps, 1), drafted=drafted, accepted=accepted)


def draft_cells(runs: Iterable[Drafts | None]) -> list[str]:
    """Return a table's cells for `COLUMNS`, over all these runs."""
    known = [run for run in runs if run]
    if not known:
        return ["n/a", "n/a"]
    steps, drafted, accepted = (sum(getattr(run, name) for run in known) for name in ("steps", "drafted", "accepted"))
    return [number(1 + accepted / steps), f"{accepted / drafted:.0%}" if drafted else "no drafts"]
