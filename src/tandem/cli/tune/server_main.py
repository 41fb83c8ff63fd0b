"""Runs `tandem serve` for one trial: `python -m tandem.cli.tune.server_main TUNE_PID serve FLAGS`.

The server ends when tune's process does. Otherwise a killed tune would leave a server that holds the cards.
"""

import contextlib
import os
import sys
import threading

import psutil

from tandem.cli.main import main


def _exit_with(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(pid).wait()
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with, args=(int(sys.argv[1]),), daemon=True).start()
    sys.exit(main(sys.argv[2:]))
