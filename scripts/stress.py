#!/usr/bin/env python3
"""Hold a server to known answers under disconnects, preemption, few open files and failing workers.

    python scripts/stress.py MODEL CASES.json --requests 10000 --kills 20 -- -tp 2 --kv-cache-tokens 4096

Starts `tandem serve MODEL` with the flags after `--`. CASES.json is a list of {"name", "group", "path", "body",
"expect"}: `body` is posted to /v1 + `path` at temperature 0, and `expect` gives any of text, reasoning, tool_calls,
finish_reason, prompt_tokens and completion_tokens. Some requests also get a grammar, or ask for several choices.
The host and disk caches are on, and each worker is corrupted a few seconds before it is killed. Only the requests that
were open during those seconds may be wrong. Exits with 0 only if every check in the closing table holds.
"""

import argparse
import contextlib
import json
import math
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx
import psutil
from stress_traffic import Json, Traffic

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support.corruption import Corrupter

if sys.platform != "win32":
    import resource

Check = tuple[str, object, bool]

MEMORY_SLACK, MEMORY_SLACK_BYTES = 0.10, 32 * 2**20
POOL_TOKENS_PER_CLIENT = 86
"""Few enough that requests are preempted."""
HOST_CACHE_BYTES = 128 * 2**20
SPOILED_PER_CORRUPTION, CORRUPTION_PATIENCE = 3, 60
WRITE_SECONDS = 3.0
"""Long enough for the disk cache to write a spoiled conversation."""


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model folder")
    parser.add_argument("cases", type=Path, help="the model's known answers")
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--requests", type=int, default=10_000, help="answers to check, or more if faults are still due"
    )
    length.add_argument("--seconds", type=float, help="run for this long instead")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--kills", type=int, default=20, help="workers to corrupt and kill, spread evenly over the run")
    parser.add_argument("--freezes", type=int, default=2, help="workers to suspend, among the kills")
    parser.add_argument("--step-timeout", type=float, default=20, help="the server's: how long each freeze lasts")
    parser.add_argument(
        "--open-files",
        type=int,
        default=512,
        help="the server's hard limit, and the silent connections opened before each fault; 0 for neither",
    )
    parser.add_argument("--groups", default="text,reasoning,tools,vision")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=900, help="seconds after which a request counts as lost")
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir(), "tandem-stress.log"))
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:split])
    if 0 < options.open_files < 2 * options.clients + 16:
        parser.error(f"{options.clients} clients need --open-files {2 * options.clients + 16} or more")
    return options, words[split + 1 :]


class Stress:
    """One run against a started server: sends the traffic, causes the faults, and judges the result."""

    def __init__(
        self, options: argparse.Namespace, http: httpx.Client, server: psutil.Process, corrupter: Corrupter
    ) -> None:
        self.options, self.http, self.server, self.corrupter = options, http, server, corrupter
        cases = json.loads(options.cases.read_text(encoding="utf-8"))
        cases = [case for case in cases if case["group"] in options.groups.split(",")]
        if not cases:
            sys.exit(f"{options.cases} has no case in the groups {options.groups}.")
        self.traffic = Traffic(http.base_url.port, cases, options.patience)
        self.dice = random.Random(options.seed)
        self.faults = ["kill"] * options.kills + ["freeze"] * options.freezes
        self.dice.shuffle(self.faults)
        self.done: list[str] = []
        self.killed_by_canary = 0
        self.unhealthy = 0
        """How often /status said that no replica could serve."""
        self.memory: dict[str, list[int]] = {"front end": [], "workers": []}
        self.silent = contextlib.ExitStack()
        self.began = time.perf_counter()

    @property
    def progress(self) -> float:
        if self.options.seconds:
            return (time.perf_counter() - self.began) / self.options.seconds
        counts = self.traffic.counts
        return (counts["sent"] - counts["disconnected"]) / self.options.requests

    def status(self) -> Json:
        status = self.http.get("/status").raise_for_status().json()
        self.unhealthy += bool(status["trouble"])
        return status

    def recovered(self, status: Json) -> bool:
        return status["restarts"] >= len(self.done) and not any(replica["trouble"] for replica in status["replicas"])

    def await_stage(self, progress: float) -> Json | None:
        """Until then, and until the new workers have answered something. None: the time is up, or they never did."""
        answered, deadline = None, time.perf_counter() + self.options.patience
        while not (self.options.seconds and self.progress >= 1) and time.perf_counter() < deadline:
            status, right = self.status(), self.traffic.counts["right"]
            if self.recovered(status):
                answered = right if answered is None else answered
                if right > answered:
                    deadline = time.perf_counter() + self.options.patience
                    if self.progress >= progress:
                        return status
            time.sleep(0.2)
        return None

    def torment(self) -> None:
        """Harm workers on schedule. Each set is weighed just before it goes."""
        stages = max(len(self.faults), 5) + 1
        for stage in range(1, stages):
            if not (status := self.await_stage(stage / stages)):
                return
            workers = [psutil.Process(rank["pid"]) for rank in status["ranks"]]
            self.memory["front end"].append(self.server.memory_info().rss)
            self.memory["workers"].append(sum(worker.memory_info().rss for worker in workers))
            if stage <= len(self.faults):
                self.crowd()
                victim, fault = self.dice.choice(workers), self.faults[stage - 1]
                if fault == "kill":
                    self.corrupt_and_kill(victim)
                    # A canary can end the victim before any answer is spoiled. Another kill then has to show that.
                    if not self.traffic.counts["spoiled"] and len(self.faults) < stages - 1:
                        self.faults.append("kill")
                else:
                    victim.suspend()
                self.done.append(fault)
            print(f"{time.perf_counter() - self.began:6.0f} s  {dict(self.traffic.counts)}", flush=True)
        self.await_stage(1)

    def corrupt_and_kill(self, victim: psutil.Process) -> None:
        """Let a worker compute wrong state and write it to the disk cache, and then kill the worker."""
        traffic, deadline = self.traffic, time.perf_counter() + CORRUPTION_PATIENCE

        def wait_until(condition: Callable[[], bool]) -> None:
            while not condition() and is_alive(victim) and time.perf_counter() < deadline:
                time.sleep(0.05)

        traffic.harmless_since = math.inf
        self.corrupter.corrupt(victim.pid)
        wait_until(lambda: self.corrupter.has_begun(victim.pid))
        # No cache has anything under a new salt. So the victim computes the prompts that later requests will repeat.
        traffic.new_shared_salt()
        wait_until(lambda: traffic.spoiled_with_shared_salt >= SPOILED_PER_CORRUPTION)
        written_at = time.perf_counter() + WRITE_SECONDS
        wait_until(lambda: time.perf_counter() >= written_at)
        if not is_alive(victim):
            self.killed_by_canary += 1
        with contextlib.suppress(psutil.NoSuchProcess):  # The victim kills itself if a canary comes first.
            victim.kill()
        while is_alive(victim):
            time.sleep(0.01)
        traffic.harmless_since = time.perf_counter()

    def crowd(self) -> None:
        """Offer the server as many silent connections as it may have open files."""
        self.silent.close()
        for _ in range(self.options.open_files):
            self.silent.enter_context(socket.create_connection(("127.0.0.1", self.traffic.port)))

    def run(self) -> list[Check]:
        seeds = [self.dice.getrandbits(32) for _ in range(self.options.clients)]
        clients = [threading.Thread(target=self.traffic.client, args=[seed], daemon=True) for seed in seeds]
        for client in clients:
            client.start()
        with self.silent:
            self.torment()
        self.traffic.stop.set()
        for client in clients:
            client.join()
        seconds = time.perf_counter() - self.began
        for _ in range(300):  # The last disconnects, or the last restart, may take a moment.
            status = self.status()
            held = {name: status["stats"][name] for name in ("running", "waiting", "slots_used", "pages_used")}
            if not any(held.values()) and self.recovered(status):
                break
            time.sleep(0.5)
        return self.judge(status, seconds, held)

    def judge(self, status: Json, seconds: float, held: Json) -> list[Check]:
        counts, features, stats, done = self.traffic.counts, self.traffic.features, status["stats"], self.done
        faults = f"{done.count('kill')} kills and {done.count('freeze')} freezes, of {len(self.faults)}"
        wanted = ["grammars", "n > 1"] + ["images"] * ("vision" in self.options.groups)
        cost = f"clients {time.process_time():.0f} s, front end {sum(self.server.cpu_times()[:2]):.0f} s"
        checks: list[Check] = [
            ("requests", f"{counts['sent']} in {seconds:.0f} s, {counts['right']} right", self.progress >= 1),
            ("right with", dict(features), all(features[name] for name in wanted)),
            ("wrong answers", counts["wrong"], not counts["wrong"]),
            ("lost requests", counts["lost"], not counts["lost"]),
            ("disconnects", counts["disconnected"], counts["disconnected"] > 0),
            ("preemptions", stats["preemptions"], stats["preemptions"] > 0),
            ("faults", faults, done == self.faults or bool(self.options.seconds and done)),
            ("restarts", stats["restarts"], stats["restarts"] == len(done)),
            ("canary failures", stats["canary_failures"], not stats["canary_failures"]),
            ("non-finite requests", stats["corrupted_requests"], not stats["corrupted_requests"]),
            ("held at the end", held, not any(held.values())),
            flatness("front end", self.memory["front end"], cache_bytes=0),
            # New workers fill their host cache as they go.
            flatness("workers", self.memory["workers"], cache_bytes=HOST_CACHE_BYTES * status["data_parallel_size"]),
        ]
        disk = status["disk_cache"]
        traffic = f"{disk['written_bytes'] / 2**20:.0f} MiB written, {disk['restored_tokens']} tokens restored"
        checks.append(("disk cache", traffic, disk["restored_tokens"] > 0))
        if "kill" in done:
            spoiled = f"{counts['spoiled']} answers before the kills; {self.killed_by_canary} died in a canary"
            checks.append(("spoiled on purpose", spoiled, counts["spoiled"] > 0))
        if status["data_parallel_size"] > 1:
            checks.append(("seen unhealthy", f"{self.unhealthy} times", not self.unhealthy))
        print(f"{'':8}{'graphs':22}{status['graphs']}\n{'':8}{'CPU time':22}{cost}")
        return checks


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def flatness(name: str, samples: list[int], cache_bytes: int) -> Check:
    """Compares the last third of the run with the middle third; the first is for caches to fill."""
    if not (third := len(samples) // 3):
        return f"memory, {name}", "the run was too short to tell", False
    middle, last = statistics.median(samples[third:-third]), statistics.median(samples[-third:])
    flat = last <= middle * (1 + MEMORY_SLACK) + MEMORY_SLACK_BYTES + cache_bytes
    return f"memory, {name}", f"{middle / 2**20:.0f} MiB, then {last / 2**20:.0f} MiB", flat


def stress(options: argparse.Namespace, server: subprocess.Popen[bytes], port: int, corrupter: Corrupter) -> bool:
    # No connection is kept: a full server closes the one that has been idle longest.
    limits = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, limits=limits, trust_env=False) as http:
        while True:
            if server.poll() is not None:
                sys.exit(f"The server did not start:\n{options.log.read_text(encoding='utf-8', errors='replace')}")
            with contextlib.suppress(httpx.TransportError):
                if http.get("/health").is_success:
                    break
            time.sleep(0.5)
        checks = Stress(options, http, psutil.Process(server.pid), corrupter).run()
    for name, value, holds in checks:
        print(f"{'ok' if holds else 'FAILED':8}{name:22}{value}")
    return all(holds for _, _, holds in checks)


def main(scratch: Path) -> int:
    options, flags = parse_arguments()
    corrupter = Corrupter(scratch)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    defaults = {
        "--kv-cache-tokens": POOL_TOKENS_PER_CLIENT * max(options.clients, 32),
        "--max-num-seqs": min(options.clients, 64),
        "--step-timeout": options.step_timeout,
        "--host-cache-gb": HOST_CACHE_BYTES / 2**30,
        "--disk-cache": scratch,
        "--disk-cache-gb": 4,
    }
    for name, value in defaults.items():
        if not any(flag.partition("=")[0] == name for flag in flags):
            flags += [name, str(value)]
    limit_files = None
    if options.open_files and sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * options.open_files, hard)), hard))
        limit_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (options.open_files,) * 2)
    command = [sys.executable, "-m", "tandem", "serve", options.model, *flags, "--port", str(port)]
    environment = os.environ | corrupter.environment
    print(f"The server's log is {options.log}", flush=True)
    with (
        options.log.open("wb") as log,
        subprocess.Popen(
            command,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=environment,
            preexec_fn=limit_files,
        ) as server,
    ):
        try:
            return 0 if stress(options, server, port, corrupter) else 1
        except (httpx.HTTPError, ConnectionError) as error:
            print(f"FAILED  the server stopped answering: {error}")
            return 1
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="tandem-stress-", ignore_cleanup_errors=True) as folder:
        sys.exit(main(Path(folder)))
