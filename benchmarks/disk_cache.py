"""The disk cache with random weights: a follow-up after `kill -9`, and what the writing costs other streams.

The server is killed once the conversation's entries are durable.
"""

import argparse
import asyncio
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.support import client
from benchmarks.support.client import Stream, random_prompt
from benchmarks.support.table import Table
from tests.support.server import Server, serve
from tests.support.waiting import until

NEIGHBOURS = 4
NEIGHBOUR_TOKENS = 30_000
QUIET_SECONDS = 4.0


async def write_beside_streams(url: str, vocabulary: int, tokens: int) -> tuple[float, float, int]:
    """Call as a conversation ends. Gives the seconds of writing, the streams' loss of speed, and the bytes."""
    streams = [Stream() for _ in range(NEIGHBOURS)]
    tasks = [asyncio.create_task(client.stream(url, random_prompt(8, vocabulary), tokens, one)) for one in streams]
    began = ended = 0.0
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
        while not ended or time.perf_counter() < ended + QUIET_SECONDS:
            disk = (await http.get("/status")).json()["disk_cache"]
            if any(task.done() for task in tasks):
                await asyncio.gather(*tasks)
                raise RuntimeError("The other streams ended before the measurement did.")
            began = began or (time.perf_counter() if disk["bytes"] else 0.0)
            ended = ended or (0.0 if disk["writing"] else time.perf_counter())
            await asyncio.sleep(0.05)
    for task in tasks:
        task.cancel()
    if not began:
        raise RuntimeError("Nothing was written. The server's log has the cause.")

    def rate(begin: float, end: float) -> float:
        return sum(one.rate_between(begin, end) for one in streams)

    # A short write is judged over a second, in which there are enough steps to count.
    judged = max(ended, began + 1)
    return ended - began, 1 - rate(began, judged) / rate(judged, ended + QUIET_SECONDS), disk["bytes"]


def wait_until_durable(url: str) -> None:
    """Wait for the canary that verifies the entries. `kill -9` would drop the entries before that."""

    def is_durable() -> bool:
        disk = httpx.get(f"{url}/status", trust_env=False).json()["disk_cache"]
        return not (disk["unverified_entries"] or disk["writing"])

    until(is_durable)


def kill(server: Server) -> None:
    workers = psutil.Process(server.process.pid).children()
    server.process.kill()
    psutil.wait_procs(workers, timeout=10)


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("tandem-cache/*.*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Flags after -- go to the server.")
    parser.add_argument("model", help="A folder with the model's config.json")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--folder", help="On the disk to measure. Default: the temporary folder")
    parser.add_argument("--cold", action="store_true", help="Read from the disk itself, not the system's cache (Linux)")
    parser.add_argument("--vocabulary", type=int, default=30_000, help="Prompts use token ids below this")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:split])
    prompt, length = random_prompt(options.tokens, options.vocabulary), options.tokens + 1024

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder)))
        flags = ["--load-format", "dummy", "--devices", options.device, "--disk-cache", folder]
        flags += ["--max-model-len", length, "--max-num-seqs", NEIGHBOURS, *words[split + 1 :]]
        # Without drafts a stream's speed does not depend on its text.
        flags += ["--num-speculative-tokens", 0] * ("--num-speculative-tokens" not in words)
        with serve(options.model, *flags) as server:
            client.one(server.url, random_prompt(8, options.vocabulary), 2)
            first = client.one(server.url, prompt, 16)
            writing = write_beside_streams(server.url, options.vocabulary, min(NEIGHBOUR_TOKENS, length - 8))
            seconds, loss, size = asyncio.run(writing)
            wait_until_durable(server.url)
            kill(server)
        if options.cold:
            drop_from_page_cache(folder)
        with serve(options.model, *flags) as server:
            second = client.one(server.url, prompt + first.tokens + random_prompt(100, options.vocabulary), 16)
            kill(server)

    share = second.first_token_seconds / first.first_token_seconds
    table = Table("What", "Measured")
    table.row(f"First token after {options.tokens:,} computed", f"{first.first_token_seconds:.2f} s")
    source = "the disk" if options.cold else "the system's file cache"
    table.row(
        f"First token of a follow-up after kill -9, from {source}",
        f"{second.first_token_seconds:.2f} s, or {share:.2f} of that; {second.cached_tokens:,} tokens cached",
    )
    table.row("Writing it", f"{size / 1e9:.2f} GB in {seconds:.1f} s")
    table.row(f"{NEIGHBOURS} other streams meanwhile", f"{loss:.1%} slower")
    sys.exit(second.cached_tokens < options.tokens - 1 or share > 0.5 or loss > 0.03)


if __name__ == "__main__":
    main()
