"""Holds what is known of each candidate, and ranks the candidates."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

import msgspec

from tandem.cli.tune.setups import Setup, is_lossy
from tandem.cli.tune.traffic import Round
from tandem.qualify.quality.figures import Change

TIE_SHARE = 0.03
"""Rates within this share of each other are a tie, however steady their rounds were."""
_WORTH_A_FLAG = 0.01
"""A later set-up, which has more flags, is chosen over an earlier one only if it is faster by this share."""


class Trial(msgspec.Struct):
    """One set-up and what came of it. `running` is stored before the server starts, in case the machine freezes."""

    setup: Setup
    state: Literal["running", "measured", "slow", "failed", "timed out", "does not fit"]
    detail: str = ""
    rounds: list[Round] = []
    known_answers: int = 0
    max_context: int | None = None
    transport: str | None = None
    """The link that the server used, which `--link auto` leaves open."""
    quality: Change | None = None
    seconds: float = 0.0

    @property
    def rate(self) -> float:
        return statistics.fmean(each.tokens_per_second for each in self.rounds)

    @property
    def standard_error(self) -> float:
        if len(self.rounds) < 2:
            return 0.0
        return statistics.stdev(each.tokens_per_second for each in self.rounds) / math.sqrt(len(self.rounds))


def answers_needed(trials: Sequence[Trial]) -> int:
    """Return the most known answers that a lossless set-up got right. A set-up that gets fewer is wrong."""
    return max((trial.known_answers for trial in trials if not is_lossy(trial.setup)), default=0)


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Return the set-ups that ran and answered rightly, the fastest first."""
    needed = answers_needed(trials)
    sound = [trial for trial in trials if trial.state in ("measured", "slow") and trial.known_answers >= needed]
    return sorted(sound, key=lambda trial: -trial.rate)


def tied(one: Trial, other: Trial) -> bool:
    noise = 2 * math.hypot(one.standard_error, other.standard_error)
    return abs(one.rate - other.rate) <= max(noise, TIE_SHARE * max(one.rate, other.rate))


def best(trials: Sequence[Trial]) -> Trial | None:
    """Choose among trials given in the order tried. A lossy set-up must beat all lossless ones clearly."""
    sound = ranked(trials)
    if not sound:
        return None
    lossless = [trial for trial in sound if not is_lossy(trial.setup)]
    if lossless and tied(lossless[0], sound[0]):
        sound = lossless
    return next(trial for trial in trials if trial in sound and trial.rate >= (1 - _WORTH_A_FLAG) * sound[0].rate)
