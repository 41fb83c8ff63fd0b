"""Stores a search after every trial, so that the same command resumes it."""

from pathlib import Path
from typing import Any

import msgspec

from tandem.cli.tune.traffic import Traffic
from tandem.cli.tune.trials import Trial
from tandem.errors import TandemError
from tandem.qualify.reports import formats
from tandem.qualify.server import differences

_NAME, _KIND = "progress.json", "tune-progress"


class Progress(msgspec.Struct):
    """All trials so far, with the conditions under which their figures can be compared."""

    conditions: dict[str, Any]
    traffic: Traffic | None = None
    trials: list[Trial] = []

    def save(self, folder: Path) -> None:
        formats.save(folder / _NAME, _KIND, self)


def load_progress(folder: Path, conditions: dict[str, Any]) -> Progress:
    """Return the search in this folder, or a new one. Raises TandemError if its conditions were different."""
    if not (folder / _NAME).exists():
        return Progress(conditions)
    progress = formats.load(folder / _NAME, _KIND, Progress)
    if changed := differences(progress.conditions, conditions):
        raise TandemError(
            f"{folder} holds a search that differs in: {', '.join(changed)}. "
            "Choose another --out, or delete that folder to start again."
        )
    for trial in progress.trials:
        if trial.state == "running":
            trial.state, trial.detail = "failed", "tune was killed, or the machine froze, during this trial."
    return progress
