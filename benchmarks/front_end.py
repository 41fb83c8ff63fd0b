"""The front end's cost with no model behind it.

    python -m benchmarks.front_end FOLDER [--template FILE] [--only costs|overload|limits]

FOLDER holds a tokenizer, and unless --template names one, a chat template with XML tool calls.

costs: how time grows with the prompt, the tools and the output. Requests go straight to the ASGI app, so the socket
is not counted. Time is the process's CPU time, the least of three runs. Memory is Python's own peak, which leaves
out the tokenizer's.

overload: what many of the largest allowed requests at once do to the server's memory, and to a stream beside them.

limits: how fast patterns, replies and uploads that could cost gigabytes are answered or refused, under a 2 GiB cap.
"""

import argparse
import asyncio
import json
import random
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from rich.console import Console
from rich.table import Table

from benchmarks.limits import limits
from benchmarks.overload import overload
from tandem.api.app import create_app
from tandem.settings import EngineSettings, ServerSettings
from tests.support.scripted import ScriptedEngine, call, model_config, tool, user

WORDS = ("the", "of", "value", "return", "<div>", "index", "error", "日本", "self", "if", "42", "(", ")", "=", "\n\n")
WRITE = tool("write", text={"type": "string"})

Bodies = list[dict[str, Any]]


class FrontEnd:
    def __init__(self, folder: Path, template: str | None) -> None:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        config = model_config(tokenizer)
        self.engine = ScriptedEngine(tokenizer, config.eos_token_ids[0], 2_000_000)
        self.app = create_app(
            self.engine, config, str(folder), EngineSettings("model"), ServerSettings(chat_template=template)
        )
        self.noise = random.Random(0)

    def words(self, count: int) -> str:
        return " ".join(self.noise.choices(WORDS, k=count))

    def say(self, text: str, step: int = 3) -> None:
        self.engine.reset()
        self.engine.say("", tokens=tuple(self.engine.encode(text)), step=step)

    async def post(self, body: bytes) -> None:
        incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})

        async def send(message: Any) -> None:
            if message.get("status", 200) != 200:
                raise RuntimeError(f"The request was refused with {message['status']}.")

        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": [], "query_string": b""}
        await self.app(scope, incoming.get, send)

    async def prompt(self, turns: int) -> Bodies:
        self.say("</think>Ok")
        roles = ("user", "assistant")
        return [{"messages": [{"role": roles[at % 2], "content": self.words(400)} for at in range(2 * turns + 1)]}]

    async def follow_up(self, turns: int) -> Bodies:
        [body] = await self.prompt(turns)
        await self.post(json.dumps(body).encode())
        self.say("</think>Ok")
        return [{"messages": [*body["messages"], {"role": "assistant", "content": "Ok"}, user(self.words(100))]}]

    async def tools(self, count: int) -> Bodies:
        self.say("</think>Ok")
        properties = [
            {f"p{at}": {"type": "string", "description": self.words(30)} for at in range(5)} for _ in range(count)
        ]
        return [{"messages": [user("Hi")], "tools": [tool(f"t{at}", **each) for at, each in enumerate(properties)]}]

    async def output(self, words: int) -> Bodies:
        self.say(
            f"{self.words(words // 4)}</think>{self.words(words // 4)}{call('write', text=self.words(words // 2))}"
        )
        return [{"messages": [user("Hi")], "tools": [WRITE], "stream": True, "stop": ["END"]}]

    async def streams(self, count: int) -> Bodies:
        self.say(f"</think>{self.words(500)}", step=1)
        return [{"messages": [user("Hi")], "tools": [WRITE], "stream": True}] * count

    async def measure(self, make: Callable[[], Any], traced: bool) -> float:
        bodies = [json.dumps(body).encode() for body in await make()]
        if traced:
            tracemalloc.start()
        start = time.process_time()
        await asyncio.gather(*map(self.post, bodies))
        figure = tracemalloc.get_traced_memory()[1] if traced else time.process_time() - start
        tracemalloc.stop()
        return figure


async def costs(front: FrontEnd) -> None:
    table = Table("Case", "Tokens", "CPU ms", "µs a token", "Peak MiB")
    for name, make, sizes in [
        ("new prompt", front.prompt, (11, 110)),
        ("follow-up", front.follow_up, (11, 110)),
        ("tools", front.tools, (30, 300)),
        ("output", front.output, (4000, 40000)),
        ("streams", front.streams, (32,)),
    ]:
        for size in sizes:
            seconds = min([await front.measure(partial(make, size), traced=False) for _ in range(3)])
            peak = await front.measure(partial(make, size), traced=True)
            tokens = sum(len(each.request.prompt) + len(each.script.tokens) for each in front.engine.generations)
            figures = (f"{tokens:,}", f"{seconds * 1e3:.1f}", f"{seconds / tokens * 1e6:.2f}", f"{peak / 2**20:.1f}")
            table.add_row(name, *figures)
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--template")
    parser.add_argument("--only", choices=("costs", "overload", "limits"))
    parser.add_argument("--case", default="", help="only the overload and limits cases whose names hold this")
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    if options.only in (None, "costs"):
        asyncio.run(costs(FrontEnd(options.folder, options.template)))
    if options.only in (None, "overload"):
        overload(options.folder, options.template, options.clients, options.case)
    if options.only in (None, "limits"):
        limits(options.folder, options.template, options.case)


if __name__ == "__main__":
    main()
