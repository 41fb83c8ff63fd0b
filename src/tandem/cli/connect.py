"""Runs `tandem connect CLIENT [URL]`, which fills in a client's settings from the running server."""

import asyncio
import math
import re
import sys
from typing import Any

from tandem.cli.client_settings import CLIENTS, Served
from tandem.cli.flags.flag import Flag
from tandem.cli.flags.parser import FlagParser
from tandem.cli.flags.qualify import key_from_environment
from tandem.cli.flags.values import integer
from tandem.cli.launch import read_value
from tandem.contracts.step import PAGE_TOKENS
from tandem.errors import TandemError, nearest
from tandem.qualify.client import Endpoint, json_object
from tandem.qualify.reports.document import printable

_ALIASES = {"claude": "claude-code", "qwen": "qwen-code", "openwebui": "open-webui"}
_SMALL_CONTEXT = 32_768
_AGENTS = Flag("--agents N", integer(1), "Agents that run at once. Each gets a context that lets all fit the KV pool")


def main(argv: list[str]) -> int:
    parser = FlagParser("tandem connect", "Print a client's settings for a running server. No key is printed.")
    parser.add_argument("client", metavar="CLIENT", help=", ".join(CLIENTS))
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", metavar="URL", help="Default: %(default)s")
    parser.add_argument("--model", help="Default: the first that the server lists")
    parser.add_argument("--api-key", help="Default: TANDEM_API_KEY, else VLLM_API_KEY")
    parser.add_flags("Sharing the server", [_AGENTS])
    given, options = parser.parse(argv)
    agents = read_value(_AGENTS, given.get("--agents", "1"))
    name = re.sub(r"[\s_]+", "-", options.client.strip().lower())
    if (name := _ALIASES.get(name, name)) not in CLIENTS:
        parser.error(f"{options.client!r} is not one of {', '.join(CLIENTS)}.{nearest(name, list(CLIENTS))}")

    url = options.url if "://" in options.url else f"http://{options.url}"
    endpoint = Endpoint(url, options.model, options.api_key or key_from_environment())
    status = asyncio.run(_read_status(endpoint))
    served = _describe(endpoint, status, agents)
    settings = CLIENTS[name](served)
    # Only the settings go to stdout, so that they can be redirected into their file.
    for place, text in settings.files.items():
        print(f"# {place}", file=sys.stdout if len(settings.files) > 1 else sys.stderr, flush=True)
        print(text.rstrip("\n") + "\n", flush=True)
    notes = [settings.key_note if served.needs_key else "", settings.note]
    if settings.agent and not served.tools:
        notes.append("This model's chat template has no tool calls, which this client needs.")
    if settings.agent and served.context < _SMALL_CONTEXT:
        notes.append(f"A context of {served.context:,} tokens may not hold this client's own instructions.")
    if agents > 1:
        notes.append(f"Each of {agents} agents gets a context of {served.context:,} tokens.")
    elif settings.agent and _context_for(status, agents=2) < served.context:
        notes.append("Two full contexts do not fit in the KV pool. If several agents run at once, add --agents N.")
    for note in filter(None, notes):
        print(f"# {printable(note)}", file=sys.stderr)
    return 0


async def _read_status(endpoint: Endpoint) -> dict[str, Any]:
    async with endpoint.connected():
        status = json_object(await endpoint.get(endpoint.root + "/status"))
    if "requires_key" not in status:
        raise TandemError(f"{endpoint.root} is not a Tandem server of this version. Check the URL, or upgrade it.")
    if not endpoint.entry:
        served = printable(", ".join(status["served_model_names"]))
        raise TandemError(f"The server has no model {endpoint.model!r}. It has: {served}.")
    return status


def _context_for(status: dict[str, Any], agents: int) -> int:
    """Return the longest context with which all agents fit in the KV pools at once.

    A conversation stays on one replica. So 3 agents on 2 replicas each get half of one replica's pool.
    """
    if agents == 1:
        return status["max_model_len"]
    pools = [replica["kv_cache_tokens"] for replica in status["replicas"]]
    agents_per_replica = math.ceil(agents / len(pools))
    pages = min(pools) // PAGE_TOKENS // agents_per_replica
    if pages == 0:
        raise TandemError(f"The KV pool of {sum(pools):,} tokens is too small for {agents} agents. Lower --agents.")
    return min(status["max_model_len"], pages * PAGE_TOKENS)


def _describe(endpoint: Endpoint, status: dict[str, Any], agents: int) -> Served:
    return Served(
        root=endpoint.root,
        model=endpoint.model,
        context=_context_for(status, agents),
        vision=status["vision"],
        tools=status["tool_call_format"] is not None,
        reasoning=status["reasoning"],
        needs_key=status["requires_key"],
        fills_in=status.get("fill_in", False),
        names=status["served_model_names"],
        presets={name: preset["thinking"] for name, preset in status.get("presets", {}).items()},
        launch_arguments=status["launch_arguments"],
    )
