"""Loading a full-size checkpoint from disk on two ranks: their balance, the host's memory, and the plan's accuracy."""

import contextlib
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks.support import client
from tests.support.server import TANDEM, launch

_IDLE = "import torch, psutil; torch.ones(1, device={!r}).sum().item(); print(psutil.Process().memory_info().rss)"


def write_checkpoint(shape: Path, folder: Path) -> None:
    subprocess.run(
        [sys.executable, "scripts/write_random_checkpoint.py", shape, folder], check=True, capture_output=True
    )


def idle_bytes(device: str) -> int:
    return int(subprocess.check_output([sys.executable, "-c", _IDLE.format(device)]))


@contextlib.contextmanager
def resident_peaks(parent: int) -> Iterator[dict[int, int]]:
    """By process id, mapped file pages included. Linux's own high-water mark fills the gaps between samples."""
    peaks: dict[int, int] = defaultdict(int)
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            with contextlib.suppress(psutil.Error, OSError):
                for process in [psutil.Process(parent), *psutil.Process(parent).children()]:
                    peaks[process.pid] = max(peaks[process.pid], process.memory_info().rss, _high_water(process.pid))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def check_load(folder: Path, device: str, layout: str) -> tuple[bool, str]:
    flags = ["--devices", f"{device},{device}", layout, "2", "--max-num-seqs", "2", "--kv-cache-tokens", "65536"]
    flags += ["--num-speculative-tokens", "3", "--max-num-batched-tokens", "2048", "--port", "0"]
    with launch(*TANDEM, "serve", folder, *flags) as server, resident_peaks(server.process.pid) as peaks:
        client.one(server.wait_until_ready().url, client.random_prompt(300), 2)
        ranks = httpx.get(f"{server.url}/status").json()["ranks"]
    weights = [rank["weight_bytes"] for rank in ranks]
    apart = max(weights) / min(weights) - 1
    above = max(peaks.values()) - idle_bytes(device)
    off = max(abs(rank["planned_bytes"] / rank["memory_bytes"] - 1) for rank in ranks)
    figures = f"weights {apart:.1%} apart; peak RSS {above / 1e9:.2f} GB above idle; plan within {off:.1%}"
    return apart <= 0.1 and above <= 4e9 and off <= 0.03, figures


def _high_water(pid: int) -> int:
    status = Path(f"/proc/{pid}/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), 0)
