"""Results as Markdown, printed as they come so that a run cut short still shows what it measured."""

import json
import subprocess
import sys
from typing import Any


class Table:
    def __init__(self, *headings: str) -> None:
        print(flush=True)
        self.row(*headings)
        self.row(*["---"] * len(headings))

    def row(self, *cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def run_apart(module: str, *arguments: object) -> Any:
    """A measurement in a process of its own, which gives the card's memory back. Its last line is JSON."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{module} failed:\n{done.stderr[-1500:]}")
    return json.loads(done.stdout.splitlines()[-1])
