#!/usr/bin/env python3
"""Hold a server to known answers under disconnects, preemption and worker kills.

    python scripts/stress.py MODEL CASES.json --requests 10000 --kills 20 -- -tp 2 --kv-cache-tokens 2048

Starts `tandem serve MODEL` with the flags after `--`. CASES.json is a list of {"name", "group", "path", "body",
"expect"}: `body` is posted to /v1 + `path` at temperature 0, and `expect` gives any of text, reasoning, tool_calls,
finish_reason, prompt_tokens and completion_tokens. Exits with 0 only if every check in the closing table holds.
"""

import argparse
import asyncio
import contextlib
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
import psutil

Json = dict[str, Any]

DISCONNECT_SHARE = 0.1
MEMORY_SLACK, MEMORY_SLACK_BYTES = 0.10, 32 * 2**20


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model folder")
    parser.add_argument("cases", type=Path, help="the model's known answers")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--requests", type=int, default=10_000)
    length.add_argument("--seconds", type=float, help="run for this long instead")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--kills", type=int, default=20, help="workers to kill, spread evenly over the run")
    parser.add_argument("--groups", default="text,reasoning,tools,vision")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=900, help="seconds after which a request counts as lost")
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir(), "tandem-stress.log"))
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    return parser.parse_args(words[:split]), words[split + 1 :]


def assemble(events: list[Json]) -> Json:
    """A whole reply, or a stream's events, in the form of a case's `expect`."""
    reply: Json = {"text": "", "reasoning": ""}
    calls: list[list[str]] = []
    for event in events:
        if "error" in event:
            raise ValueError(event["error"])
        reply |= event.get("usage") or {}
        for choice in event["choices"]:
            message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            reply["text"] += message.get("content") or ""
            reply["reasoning"] += message.get("reasoning_content") or ""
            if choice.get("finish_reason"):
                reply["finish_reason"] = choice["finish_reason"]
            for call in message.get("tool_calls") or []:
                if call.get("id"):
                    calls.append([call["function"]["name"], ""])
                calls[-1][1] += call["function"].get("arguments") or ""
    reply["reasoning"] = reply["reasoning"].strip()
    reply["text"] = reply["text"].strip() if calls else reply["text"]
    return reply | {"tool_calls": [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls]}


class Stress:
    def __init__(self, options: argparse.Namespace, http: httpx.AsyncClient, server: psutil.Process) -> None:
        self.options, self.http, self.server = options, http, server
        cases = json.loads(options.cases.read_text(encoding="utf-8"))
        self.cases = [case for case in cases if case["group"] in options.groups.split(",")]
        if not self.cases:
            sys.exit(f"{options.cases} has no case in the groups {options.groups}.")
        self.dice = random.Random(options.seed)
        self.counts: Counter[str] = Counter()
        self.memory: dict[str, list[int]] = {"front end": [], "workers": []}
        self.began = time.monotonic()

    @property
    def progress(self) -> float:
        if self.options.seconds:
            return (time.monotonic() - self.began) / self.options.seconds
        return self.counts["sent"] / self.options.requests

    async def status(self) -> Json:
        return (await self.http.get("/status")).raise_for_status().json()

    async def client(self) -> None:
        while self.progress < 1:
            self.counts["sent"] += 1
            case, stream = self.dice.choice(self.cases), self.dice.random() < 0.6
            body = {"temperature": 0, "stream": stream, **case["body"]}
            if stream:
                body["stream_options"] = {"include_usage": True}
            if self.dice.random() < 0.3:  # Or every prompt would soon be a hit, and prefill would go untested.
                body["cache_salt"] = str(self.dice.random())
            leaves = self.dice.random() < DISCONNECT_SHARE
            try:
                async with asyncio.timeout(10 ** self.dice.uniform(-2, 0.5) if leaves else self.options.patience):
                    reply = assemble(await self.post("/v1" + case["path"], body))
            except TimeoutError:
                self.note("disconnected" if leaves else "lost", case, "no answer in time")
            except (httpx.HTTPError, ValueError) as error:
                self.note("lost", case, repr(error))
            else:
                wrong = {key: reply.get(key) for key, right in case["expect"].items() if reply.get(key) != right}
                self.note("wrong" if wrong else "right", case, str(wrong))

    async def post(self, path: str, body: Json) -> list[Json]:
        async with self.http.stream("POST", path, json=body) as response:
            if response.is_error or not body["stream"]:
                return [json.loads(await response.aread())]
            data = [line[5:].strip() async for line in response.aiter_lines() if line.startswith("data:")]
        return [json.loads(item) for item in data if item != "[DONE]"]

    def note(self, verdict: str, case: Json, detail: str) -> None:
        self.counts[verdict] += 1
        if verdict in ("wrong", "lost"):
            print(f"{verdict}: {case['name']}: {detail[:300]}", flush=True)

    async def torment(self) -> None:
        """Kill workers on schedule. Each set is first let to answer something, and is weighed just before it goes."""
        answered_at_kill = 0
        stages = max(self.options.kills, 5) + 1
        for stage in range(1, stages):
            while True:
                await asyncio.sleep(0.2)
                if self.progress < stage / stages:
                    continue
                status = await self.status()
                if self.progress >= 1:
                    return
                if status["trouble"] or status["restarts"] < self.counts["kills"]:
                    answered_at_kill = self.counts["right"]
                elif self.counts["right"] > answered_at_kill:
                    break
            workers = [psutil.Process(rank["pid"]) for rank in status["ranks"]]
            self.memory["front end"].append(self.server.memory_info().rss)
            self.memory["workers"].append(sum(worker.memory_info().rss for worker in workers))
            if self.counts["kills"] < self.options.kills:
                self.dice.choice(workers).kill()
                self.counts["kills"] += 1
            print(f"{time.monotonic() - self.began:6.0f} s  {dict(self.counts)}", flush=True)

    async def run(self) -> list[tuple[str, object, bool]]:
        await asyncio.gather(self.torment(), *[self.client() for _ in range(self.options.clients)])
        seconds = time.monotonic() - self.began
        for _ in range(300):  # The last disconnects, or the last restart, may take a moment.
            status = await self.status()
            held = {name: status["stats"][name] for name in ("running", "waiting", "slots_used", "pages_used")}
            if not any(held.values()) and not status["trouble"]:
                break
            await asyncio.sleep(0.5)
        counts, stats = self.counts, status["stats"]
        enough_kills = counts["kills"] == self.options.kills or bool(self.options.seconds and counts["kills"])
        return [
            ("requests", f"{counts['sent']} in {seconds:.0f} s, {counts['right']} right", counts["right"] > 0),
            ("wrong answers", counts["wrong"], not counts["wrong"]),
            ("lost requests", counts["lost"], not counts["lost"]),
            ("disconnects", counts["disconnected"], counts["disconnected"] > 0),
            ("preemptions", stats["preemptions"], stats["preemptions"] > 0),
            ("workers killed", f"{counts['kills']} of {self.options.kills}", enough_kills),
            ("restarts", stats["restarts"], stats["restarts"] == counts["kills"]),
            ("non-finite requests", stats["corrupted_requests"], not stats["corrupted_requests"]),
            ("held at the end", held, not any(held.values())),
            *[flatness(name, samples) for name, samples in self.memory.items()],
        ]


def flatness(name: str, samples: list[int]) -> tuple[str, object, bool]:
    """Compares the last third of the run with the middle third; the first is for caches to fill."""
    if not (third := len(samples) // 3):
        return f"memory, {name}", "the run was too short to tell", False
    middle, last = statistics.median(samples[third:-third]), statistics.median(samples[-third:])
    flat = last <= middle * (1 + MEMORY_SLACK) + MEMORY_SLACK_BYTES
    return f"memory, {name}", f"{middle / 2**20:.0f} MiB, then {last / 2**20:.0f} MiB", flat


async def stress(options: argparse.Namespace, server: subprocess.Popen[bytes], port: int) -> bool:
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{port}", timeout=None, limits=limits, trust_env=False
    ) as http:
        while True:
            if server.poll() is not None:
                sys.exit(f"The server did not start:\n{options.log.read_text(encoding='utf-8', errors='replace')}")
            with contextlib.suppress(httpx.TransportError):
                if (await http.get("/health")).is_success:
                    break
            await asyncio.sleep(0.5)
        checks = await Stress(options, http, psutil.Process(server.pid)).run()
    for name, value, holds in checks:
        print(f"{'ok' if holds else 'FAILED':8}{name:22}{value}")
    return all(holds for _, _, holds in checks)


def main() -> int:
    options, flags = parse_arguments()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if not any(flag.startswith("--kv-cache-tokens") for flag in flags):
        flags = ["--kv-cache-tokens", "2752", "--max-num-seqs", str(options.clients), *flags]  # Small, so it preempts.
    command = [sys.executable, "-m", "tandem", "serve", options.model, *flags, "--port", str(port)]
    print(f"The server's log is {options.log}", flush=True)
    with options.log.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT) as server:
        try:
            return 0 if asyncio.run(stress(options, server, port)) else 1
        except httpx.TransportError:
            print("FAILED  the server stopped answering")
            return 1
        finally:
            server.terminate()


if __name__ == "__main__":
    sys.exit(main())
