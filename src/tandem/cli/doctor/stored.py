"""Reads a report that `tandem doctor --json` printed, in this release or in an earlier one."""

import json
from pathlib import Path
from typing import Any

from tandem.cli.doctor.text import as_text
from tandem.errors import TandemError
from tandem.files import read_text

REPORT_VERSION = 1
"""Fields may be added within a version. `_with_current_fields` gives an older report the added fields."""


def stored_report_as_text(path: Path) -> str:
    """Return a stored report as text. Raises TandemError for any other file, and for a report of a newer format."""
    try:
        report = json.loads(read_text(path))
        if report["version"] > REPORT_VERSION:
            raise TandemError(
                f"{path} has format version {report['version']}; this Tandem reads {REPORT_VERSION}. Upgrade Tandem."
            )
        return as_text(_with_current_fields(report))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise TandemError(f"{path} is damaged, or is not the output of `tandem doctor --json`.") from None


def _with_current_fields(report: dict[str, Any]) -> dict[str, Any]:
    added: dict[str, Any] = {"compiler": [], "warnings": [], "shape": None, "formats": [], "predictions": []}
    report = added | {"hardware": None, "attention": None} | report
    # Release 0.1.0 gave links no name. It and 0.2.0 called a link's error `trouble`.
    links = [{"name": f"{link['link']} link", "error": link.get("trouble")} | link for link in report["links"]]
    predictions = [{"prefill_tokens_per_second": None, "with_drafts": []} | row for row in report["predictions"]]
    return report | {"links": links, "predictions": predictions}
