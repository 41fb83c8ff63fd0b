"""A real server in a process of its own, on a free loopback port."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

TANDEM = (sys.executable, "-m", "tandem")


class ServerExited(AssertionError):
    def __init__(self, code, log):
        super().__init__(f"the server exited with {code}:\n{log}")
        self.code = code
        self.log = log


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    url: str = ""
    """Without /v1."""

    def log(self):
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    def wait_for(self, pattern, timeout=300):
        """The first match of `pattern` in the log, once it is there."""
        deadline = time.monotonic() + timeout
        while True:
            code = self.process.poll()
            if match := re.search(pattern, self.log()):
                return match
            if code is not None:
                raise ServerExited(code, self.log())
            assert time.monotonic() < deadline, f"no {pattern!r} after {timeout} s:\n{self.log()}"
            time.sleep(0.1)

    def wait_until_ready(self):
        self.url = self.wait_for(r"Ready at (\S+) ")[1]
        return self


@contextlib.contextmanager
def launch(*command, env=None, cwd=None):
    """Start a whole command line, without waiting for it. `env` adds to this process's environment."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log_path = Path(folder) / "server.log"
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | {name: str(value) for name, value in (env or {}).items()},
                cwd=cwd,
            )
        server = Server(process, log_path)
        try:
            yield server
        except BaseException:
            print(server.log()[-8000:], file=sys.stderr)
            raise
        finally:
            _stop(process)


@contextlib.contextmanager
def serve(model_folder, *flags, env=None):
    """`tandem serve`, ready to answer. Raises ServerExited, with `.code` and `.log`, if it does not get that far."""
    with launch(*TANDEM, "serve", model_folder, "--port", "0", "--shutdown-timeout", "2", *flags, env=env) as server:
        yield server.wait_until_ready()


def _stop(process):
    if process.poll() is not None:
        return
    children = []
    with contextlib.suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
