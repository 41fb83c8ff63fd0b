"""Limits how much space the disk cache takes, and how much it writes in a day."""

import datetime
import logging

from tandem.contracts.tensor_spec import GIB
from tandem.engine.disk_cache.folder import Survey
from tandem.settings import EngineSettings

log = logging.getLogger("tandem")

_RESERVE_SHARE = 0.1
_MAX_RESERVE_BYTES = 20 * GIB
"""The cache leaves a tenth of the disk free, or this much if that is less."""


class SpaceLimit:
    """The most bytes that the entries may take: --disk-cache-gb, or less if the disk is short of free space."""

    def __init__(self, settings: EngineSettings) -> None:
        self._configured = int(settings.disk_cache_gb * GIB)
        self.nbytes = self._configured
        self._warned_at_bytes: int | None = None

    def update(self, survey: Survey) -> None:
        """Fit the limit to the disk's free space, less the reserve, and to what other servers are writing."""
        reserve = min(int(survey.disk_bytes * _RESERVE_SHARE), _MAX_RESERVE_BYTES)
        durable = sum(files.nbytes for files in survey.entries.values())
        held = durable + survey.own_staged_bytes + survey.others_staged_bytes
        fits = max(held + survey.free_bytes - reserve, 0)
        self.nbytes = max(min(self._configured, fits) - survey.others_staged_bytes, 0)
        # Free space changes all the time, so the warning is repeated only when the limit has halved.
        if fits < self._configured and (self._warned_at_bytes is None or fits < self._warned_at_bytes / 2):
            self._warned_at_bytes = fits
            log.warning(
                "The disk cache is limited to %.3g GiB, not the %.3g of --disk-cache-gb, so that %.3g GiB of its disk "
                "stay free. Free some space, or name a folder on a larger disk.",
                fits / GIB,
                self._configured / GIB,
                reserve / GIB,
            )


class DailyLimit:
    """Counts the bytes written on each calendar day, because writes wear an SSD out."""

    def __init__(self, settings: EngineSettings) -> None:
        self.nbytes = int(settings.disk_cache_daily_gb * GIB)
        self.written_since_start = 0
        self._written = ("", 0)
        """A day, and the bytes that all servers wrote to the folder on that day."""
        self._warned_on = ""

    @property
    def written_today(self) -> int:
        """Return the bytes that were written today. Any thread may read this."""
        day, nbytes = self._written
        return nbytes if day == today() else 0

    def update(self, survey: Survey) -> None:
        """Count what earlier and other servers have written today."""
        if survey.writes and survey.writes.day == today():
            self._written = (survey.writes.day, max(self.written_today, survey.writes.nbytes))

    def allows(self, nbytes: int) -> bool:
        """Return whether that many more bytes may be written today. The day's first refusal is logged."""
        if self.written_today + nbytes <= self.nbytes:
            return True
        if self._warned_on != today():
            self._warned_on = today()
            log.warning(
                "Until midnight, the disk cache skips conversations that would pass --disk-cache-daily-gb (%.3g). "
                "Raise that limit if the disk can bear more writes.",
                self.nbytes / GIB,
            )
        return False

    def count(self, nbytes: int) -> None:
        self._written = (today(), self.written_today + nbytes)
        self.written_since_start += nbytes


def today() -> str:
    return datetime.date.today().isoformat()
