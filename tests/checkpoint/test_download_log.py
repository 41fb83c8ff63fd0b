import logging
from types import SimpleNamespace

from tandem.checkpoint import download_log


def test_a_download_is_logged_with_its_size_and_rate_every_ten_seconds(caplog, monkeypatch, capsys):
    caplog.set_level(logging.INFO, "tandem")
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(download_log, "time", clock)
    files, transfer = (download_log.DownloadLog(total=0, unit="B", desc=name) for name in ("", "Downloading bytes"))
    files.total = transfer.total = 2_500_000_000
    for _ in range(25):
        clock.now += 1
        files.update(100_000_000)
        transfer.update(100_000_000)
    assert caplog.messages == [f"Downloaded {done:.2f} of 2.50 GB begun, at 100.0 MB/s" for done in (1, 2, 2.5)]
    assert "%" not in capsys.readouterr().err
