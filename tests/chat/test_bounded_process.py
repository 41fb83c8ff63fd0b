import os

import pytest

from tandem.chat.bounded_process import run_bounded

MODULE = """
import sys, time
from tandem.chat.bounded_process import read_input

def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass

spin(float(sys.argv[1]))
given = read_input()
spin(float(sys.argv[2]))
sys.stdout.buffer.write(given)
"""


@pytest.mark.parametrize(("before", "after", "outcome"), [(0.6, 0.1, (b"text", None)), (0, 30, (b"", "time"))])
def test_only_the_cpu_time_after_the_start_counts(tmp_path, monkeypatch, before, after, outcome):
    (tmp_path / "spinner.py").write_text(MODULE, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    found = run_bounded(["spinner", str(before), str(after)], b"text", seconds=60, cpu_seconds=0.4, memory_bytes=2**30)
    assert found == outcome
