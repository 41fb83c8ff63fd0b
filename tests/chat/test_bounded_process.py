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
open("started", "w").close()
given = read_input()
spin(float(sys.argv[2]))
sys.stdout.buffer.write(given)
"""


@pytest.fixture(autouse=True)
def spinner(tmp_path, monkeypatch):
    (tmp_path / "spinner.py").write_text(MODULE, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("before", "after", "outcome"), [(0.6, 0.1, (b"text", None)), (0, 30, (b"", "time"))])
def test_only_the_cpu_time_after_the_start_counts(before, after, outcome):
    found = run_bounded(["spinner", str(before), str(after)], b"text", seconds=60, cpu_seconds=0.4, memory_bytes=2**30)
    assert found == outcome


def test_a_process_is_not_killed_while_it_starts(tmp_path):
    found = run_bounded(["spinner", "0.3", "30"], b"text", seconds=0, memory_bytes=2**30)
    assert found == (b"", "time") and (tmp_path / "started").exists()
