"""Measures the front end's memory under the largest allowed requests, all sent at once beside one stream.

`benchmarks.front_end` runs these cases. The server is a separate process, with a scripted engine that holds each
request for half a second. Growth is the server's peak resident memory minus its memory at the start, sampled every 5
ms. The stream has a token due every 10 ms. On a busy machine, read the stream's longest gap in the server's CPU time.
"""

import asyncio
import base64
import contextlib
import io
import json
import math
import multiprocessing
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import replace
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil
from PIL import Image

from benchmarks.support.table import Table
from tandem.api.guards.uploads import MAX_BODY_BYTES
from tandem.contracts.request import Request
from tandem.scheduler.sequence import Sequence
from tests.support import scripted

MIB = 1 << 20
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_STREAM_TOKENS = 200_000

Result = TypeVar("Result")
Call = tuple[str, list[bytes]]
"""A path, and a body in pieces that clients share."""


def _serve(folder: Path, template: str | None, memory_cap: int | None, pipe: Connection) -> None:
    if memory_cap and sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (memory_cap, memory_cap))
    sys.setswitchinterval(0.001)  # as `tandem serve` does
    small = scripted.model_config

    def qwen_sized(tokenizer: Any) -> Any:
        config = small(tokenizer)
        return replace(config, vision=replace(config.vision, max_pixels=4096 * 4096))

    scripted.model_config = qwen_sized
    with scripted.scripted_server(folder, 262_144, chat_template=template, log_requests=False) as api:
        engine = api.engine
        word = tuple(engine.encode(" the")[:1])

        def submit(request: Request) -> scripted.ScriptedGeneration:
            """Start a scripted answer, with the work and memory that the real engine spends on a request."""
            engine.generations.clear()
            script = scripted.Script(tokens=word, stall=0.5)
            if request.sampling.logprobs:
                script = scripted.Script(tokens=word * request.max_tokens, stall=0.5)
            if request.max_tokens == _STREAM_TOKENS:
                script = scripted.Script(tokens=word * _STREAM_TOKENS, step=1, pause=0.01)
            generation = scripted.ScriptedGeneration(engine, request, script)
            generation.sequence = sequence = Sequence(request)
            assert 0 <= min(sequence.tokens) <= max(sequence.tokens)
            return generation

        engine.submit = submit
        pipe.send(api.base_url.port)
        pipe.recv()


@cache
def _png(mode: str) -> bytes:
    file = io.BytesIO()
    Image.new(mode, (8000, 8000), "orange").save(file, "PNG")
    content = file.getvalue()
    return base64.b64encode(content + bytes(-len(content) % 3))


@cache
def _filler(unit: str, size: int) -> bytes:
    return unit.encode() * (size // len(unit.encode()))


def _image(client: int, mode: str) -> Call:
    """Return a request with a 64-megapixel PNG.

    Bytes after the PNG's end make each client's file unique, and 32 MiB.
    """
    own = base64.b64encode(client.to_bytes(3, "big"))
    url = [_png(mode), own, _filler("AAAA", 32 * MIB * 4 // 3 - len(_png(mode)) - 8)]
    padding = _filler("x", 56 * MIB)
    opening = b'{"messages":[{"role":"user","content":[{"type":"image_url","image_url":"data:image/png;base64,'
    return CHAT, [opening, *url, b'"}]}],"max_tokens":1,"padding":"', padding, b'"}']


def _prompt(path: str, unit: str, size: int) -> Call:
    return path, [b'{"prompt":"', _filler(unit, size), b'"}']


def _message(unit: str) -> Call:
    return CHAT, [b'{"messages":[{"role":"user","content":"', _filler(unit, MAX_BODY_BYTES - 100), b'"}]}']


def _choices(client: int) -> Call:
    prompt = random.Random(client).choices(range(1000), k=250_000)
    return COMPLETIONS, [json.dumps({"prompt": prompt, "n": 128, "max_tokens": 1}).encode()]


def _values(unit: str, count: int) -> Call:
    return COMPLETIONS, [b'{"prompt":"Hi","padding":[', _filler(unit, count * len(unit)), b"0]}"]


def _mixed(client: int) -> Call:
    """Return a request of about 100 MiB. One in eight holds a 64-megapixel image, and the others hold too much text."""
    if client % 8 == 0:
        return _image(client, "RGBA" if client % 16 else "RGB")
    return _message("a <b> ") if client % 2 else _prompt(COMPLETIONS, "a ", 99 * MIB)


# A name, how many of the clients take part, and what each sends.
CASES: list[tuple[str, float, Callable[[int], Call]]] = [
    ("64-megapixel images in 100 MiB bodies", 1, lambda client: _image(client, "RGBA" if client % 2 else "RGB")),
    ("100 MiB bodies, most with too long a prompt", 1, _mixed),
    ("/tokenize, 7.9 million emoji", 1 / 32, lambda _: _prompt("/tokenize", "🦣", 4 * 7_900_000)),
    ("70 MiB of <think>", 1 / 16, lambda _: _prompt(COMPLETIONS, "<think>", 70 * MIB)),
    ("n: 128 on 250,000 tokens", 1 / 32, _choices),
    ("4 million numbers", 1 / 64, lambda _: _values("1000,", 3_999_000)),
    ("2 million lists", 1 / 64, lambda _: _values("[1],", 1_990_000)),
    ("1 million objects", 1 / 64, lambda _: _values('{"a":1},', 1_000_000)),
]


async def _post(port: int, call: Call) -> int:
    path, pieces = call
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    length = sum(map(len, pieces))
    writer.write(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
    for piece in pieces:
        for start in range(0, len(piece), MIB):
            writer.write(memoryview(piece)[start : start + MIB])
            await writer.drain()
    status = int((await reader.readline()).split()[1])
    writer.close()
    return status


async def _post_all(port: int, calls: list[Call]) -> list[int]:
    return await asyncio.gather(*(_post(port, call) for call in calls))


def measure(
    port: int, server: psutil.Process, clients: Coroutine[Any, Any, Result]
) -> tuple[Result, int, float, float]:
    """Run the clients. Returns their result, the peak memory, and the stream's longest gap in wall and CPU time."""
    streaming, done = threading.Event(), threading.Event()
    peaks, gaps = [0], [(0.0, 0.0)]

    def sample() -> None:
        while not done.wait(0.005):
            peaks.append(server.memory_info().rss)

    def stream() -> None:
        body = {"prompt": "Hi", "max_tokens": _STREAM_TOKENS, "stream": True}
        url = f"http://127.0.0.1:{port}{COMPLETIONS}"
        with httpx.stream("POST", url, json=body, timeout=60, trust_env=False) as reply:
            last = None
            for _ in reply.raise_for_status().iter_raw():
                now = time.perf_counter(), sum(server.cpu_times()[:2])
                if last:
                    gaps.append((now[0] - last[0], now[1] - last[1]))
                last = now
                streaming.set()
                if done.is_set():
                    return
        gaps.append((math.inf, math.inf))

    threads = [threading.Thread(target=target, daemon=True) for target in (sample, stream)]
    for thread in threads:
        thread.start()
    if not streaming.wait(60):
        raise RuntimeError("The stream did not start.")
    result = asyncio.run(clients)
    done.set()
    for thread in threads:
        thread.join()
    return result, max(peaks), max(gap for gap, _ in gaps), max(cpu for _, cpu in gaps)


@contextlib.contextmanager
def running_server(folder: Path, template: str | None, memory_cap: int | None) -> Iterator[tuple[int, psutil.Process]]:
    """Start the server in a process of its own, and yield its port and that process."""
    context = multiprocessing.get_context("spawn")
    pipe, servers_pipe = context.Pipe()
    process = context.Process(target=_serve, args=(folder, template, memory_cap, servers_pipe), daemon=True)
    process.start()
    servers_pipe.close()
    yield pipe.recv(), psutil.Process(process.pid)
    pipe.send(None)
    process.join()


def counted(statuses: Iterable[int]) -> str:
    return ", ".join(f"{count} of {status}" for status, count in sorted(Counter(statuses).items()))


def overload(folder: Path, template: str | None, clients: int, only: str) -> None:
    with running_server(folder, template, None) as (port, server):
        at_start = server.memory_info().rss
        table = Table(
            "Case", "Clients", "Statuses", "Growth, MiB", "Longest gap, s", "In CPU, s", "Seconds", "Server CPU, s"
        )
        for name, share, make in CASES:
            if only in name:
                calls = [make(client) for client in range(max(1, int(clients * share)))]
                began, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
                statuses, peak, gap, cpu_gap = measure(port, server, _post_all(port, calls))
                times = f"{time.perf_counter() - began:.0f}", f"{sum(server.cpu_times()[:2]) - cpu:.0f}"
                growth = (peak - at_start) // MIB
                table.row(name, len(calls), counted(statuses), growth, f"{gap:.2f}", f"{cpu_gap:.2f}", *times)
