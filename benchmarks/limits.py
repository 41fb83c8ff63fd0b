"""Measures how fast the front end answers or refuses small requests that could cost it gigabytes.

`benchmarks.front_end` runs these cases, on the server and beside the stream of `benchmarks.overload`. On Linux the
server's memory is capped at 2 GiB. A reply's time runs from the request's first byte to the reply's last byte, or to
its status line if the client never reads. On a busy machine, read the server's CPU time, which includes the stream's.
"""

import asyncio
import base64
import io
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image

from benchmarks.overload import CHAT, COMPLETIONS, MIB, counted, measure, running_server
from benchmarks.support.table import Table
from tests.support.scripted import tool, user

MEMORY_CAP = 2 << 30
_NESTED = "((a{1000}){1000}){1000}"
_DOUBLING = "start: R0\n" + "".join(f"R{n}: R{n + 1} R{n + 1}\n" for n in range(30)) + 'R30: "a"'

Replies = list[tuple[int, float]]
"""The status and the seconds of each reply."""
Case = Callable[[httpx.AsyncClient], Awaitable[Replies]]


def _post(path: str, **body: Any) -> Case:
    async def case(client: httpx.AsyncClient) -> Replies:
        began = time.perf_counter()
        async with client.stream("POST", path, json=body) as reply:
            async for _ in reply.aiter_raw():
                pass
        return [(reply.status_code, time.perf_counter() - began)]

    return case


def _chat(**fields: Any) -> Case:
    return _post(CHAT, messages=[user("Hi")], **fields)


def _scored_prompt(tokens: int) -> Case:
    return _post(COMPLETIONS, prompt=list(range(tokens)), max_tokens=1, prompt_logprobs=20)


def _never_read(metadata_bytes: int) -> Case:
    async def case(client: httpx.AsyncClient) -> Replies:
        body = json.dumps({"input": "Hi", "stream": True, "metadata": {"a": "x" * metadata_bytes}}).encode()

        async def open_stream() -> tuple[httpx.Response, float]:
            began = time.perf_counter()
            reply = await client.send(client.build_request("POST", "/v1/responses", content=body), stream=True)
            return reply, time.perf_counter() - began

        opened = await asyncio.gather(*(open_stream() for _ in range(12)))
        await asyncio.sleep(2)
        for reply, _ in opened:
            await reply.aclose()
        return [(reply.status_code, seconds) for reply, seconds in opened]

    return case


@cache
def _photo() -> str:
    file = io.BytesIO()
    Image.effect_noise((4000, 3000), 8).convert("RGB").save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


async def _photo_beside_slow_upload(client: httpx.AsyncClient) -> Replies:
    async def trickle() -> AsyncIterator[bytes]:
        while True:
            yield b" " * 10_000
            await asyncio.sleep(0.1)

    photo = _post(CHAT, messages=[user([{"type": "image_url", "image_url": _photo()}])], max_tokens=1)
    upload = asyncio.create_task(client.post(CHAT, content=trickle(), headers={"content-length": str(80 * MIB)}))
    await asyncio.sleep(0.2)
    replies = await photo(client)
    if upload.done():
        raise RuntimeError("The slow upload ended early.")
    upload.cancel()
    return replies


def _cases() -> dict[str, Case]:
    schema = {"type": "string", "pattern": _NESTED}
    many_scores = {"n": 64, "max_tokens": 2000, "logprobs": True, "top_logprobs": 20}
    return {
        "Nested repeats as a regex": _chat(structured_outputs={"regex": _NESTED}),
        "Nested repeats in a schema": _chat(structured_outputs={"json": schema}),
        "Nested repeats in a strict tool": _chat(tools=[tool("f", strict=True, a=schema)]),
        "Nested repeats in a Lark grammar": _chat(structured_outputs={"grammar": f"start: /{_NESTED}/"}),
        "A Lark terminal that doubles 30 times": _chat(structured_outputs={"grammar": _DOUBLING}),
        "prompt_logprobs 20 on 10,000 tokens": _scored_prompt(10_000),
        "prompt_logprobs 20 on 100,000 tokens": _scored_prompt(100_000),
        "n 64, 2,000 tokens, top_logprobs 20": _chat(**many_scores),
        "n 4, 2,000 tokens, top_logprobs 20": _chat(**many_scores | {"n": 4}),
        "12 unread streams, 30 MiB of metadata": _never_read(30 * MIB),
        "12 unread streams, 4 MiB of metadata": _never_read(4 * MIB),
        "12 megapixels beside a slow 80 MiB upload": _photo_beside_slow_upload,
    }


def _cpu_seconds(server: psutil.Process) -> float:
    """Return the CPU time of the server and of its subprocesses that have ended."""
    return sum(server.cpu_times()[:4])


def limits(folder: Path, template: str | None, only: str) -> None:
    async def run(port: int, case: Case) -> Replies:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
            return await case(client)

    _photo()  # Drawing the photo during a case would stall this process's reader of the stream.
    with running_server(folder, template, MEMORY_CAP) as (port, server):
        table = Table("Case", "Statuses", "Slowest, s", "Server CPU, s", "Peak, MiB", "Longest gap, s", "In CPU, s")
        for name, case in _cases().items():
            if only in name:
                cpu_before = _cpu_seconds(server)
                replies, peak, gap, cpu_gap = measure(port, server, run(port, case))
                statuses, seconds = zip(*replies, strict=True)
                times = f"{max(seconds):.2f}", f"{_cpu_seconds(server) - cpu_before:.2f}"
                table.row(name, counted(statuses), *times, peak // MIB, f"{gap:.2f}", f"{cpu_gap:.2f}")
