import logging

from tandem.cli import repeated_errors


def test_an_error_that_keeps_coming_is_cut_short_and_counted_and_hides_no_other(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(repeated_errors.time, "perf_counter", lambda: now[0])
    repeats = repeated_errors.RepeatFilter()

    def written(line, level=logging.ERROR, times=1):
        records = [logging.LogRecord("asyncio", level, "a.py", line, "at %d%%", (n,), None) for n in range(times)]
        return [record.getMessage() for record in records if repeats.filter(record) and repeats.filter(record)]

    flood = written(1, times=5000)
    assert len(flood) == 30 and flood[-1] == "at 29% (more lines like this are left out for up to a minute)"
    assert written(2) == ["at 0%"] and len(written(3, logging.INFO, 100)) == 100
    now[0] = 61
    assert written(1, times=2) == ["at 0% (4970 lines like this were left out)", "at 1%"]
