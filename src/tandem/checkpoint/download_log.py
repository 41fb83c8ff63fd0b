"""Logs a download's size and rate, for a log that cannot show the hub's progress bars."""

import io
import logging
import time
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger("tandem")

INTERVAL_SECONDS = 10.0
_MB = 1e6
_WORTH_A_LINE = 50 * _MB


class DownloadLog(tqdm):
    """Stands in for each of the bars of `snapshot_download`, and speaks for the one that counts the files' bytes."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._speaks = options.get("unit") == "B" and options.get("desc") != "Downloading bytes"
        self._logged_at = time.perf_counter()
        self._logged = 0
        super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})

    def display(self, *arguments: Any, **options: Any) -> None:
        pass

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        now, total = time.perf_counter(), self.total or 0
        if not self._speaks or total < _WORTH_A_LINE or self.n == self._logged:
            return
        if self.n >= total or now - self._logged_at >= INTERVAL_SECONDS:
            rate = (self.n - self._logged) / max(now - self._logged_at, 1e-9)
            self._logged_at, self._logged = now, self.n
            # The total grows as files begin: the client fetches eight at a time.
            log.info("Downloaded %.2f of %.2f GB begun, at %.1f MB/s", self.n / 1e9, total / 1e9, rate / _MB)
