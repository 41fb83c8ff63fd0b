"""Adds Windows's commit limit to the report of `tandem plan`."""

from typing import Any

from tandem.errors import TandemError
from tandem.host.commit_limit import check_commit_limit, commit_bytes


def add_commit_limit(report: dict[str, Any], nodes: int, real_cards: bool) -> None:
    """Give each layout its `commit_bytes`, and a note if this machine cannot commit that much.

    With `real_cards`, a limit at which `serve` would refuse to start also makes the report's `fits` false.
    """
    for layout in report["layouts"]:
        ranks = [(rank["device"], rank["total_bytes"]) for rank in layout["ranks"]]
        layout["commit_bytes"] = commit_bytes(layout["host_bytes"], ranks)
        try:
            note = check_commit_limit(layout["commit_bytes"] // nodes)
        except TandemError as error:
            note = str(error)
            if real_cards and report["serve"] and report["serve"]["name"] == layout["name"]:
                report.update(fits=False, serve=None)
                report["refusals"].append(note)
                continue
        if note:
            layout["notes"].append(note)
