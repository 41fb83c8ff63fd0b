import subprocess
import sys

import psutil

from tests.support.waiting import until

JOB = """
import os, pathlib, time
from tandem.host.isolated import job_main

def work(file, report):
    pathlib.Path(file).write_text(f"{os.getpid()}.")
    time.sleep(600)

job_main(work)
"""
PARENT = """
import os, sys
from tandem.host.isolated import IsolatedJob, run_jobs
run_jobs([IsolatedJob("stuck_job", sys.argv[1], os.environ)], 600)
"""


def test_a_stuck_job_does_not_outlive_a_killed_parent(tmp_path, monkeypatch):
    (tmp_path / "stuck_job.py").write_text(JOB)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    file = tmp_path / "pid"
    with subprocess.Popen([sys.executable, "-c", PARENT, file]) as parent:
        try:
            until(lambda: file.exists() and file.read_text().endswith("."), 60)
        finally:
            parent.kill()
    pid = int(file.read_text()[:-1])

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_ended, 30)
