"""Load as agents make it: conversations that grow by a turn at a time, and depend on the prefix cache."""

import asyncio
import random
import secrets
import statistics
from collections.abc import Callable

import msgspec

from tandem.errors import TandemError
from tandem.qualify import prompts
from tandem.qualify.bench import Protocol, Sample, inspect_reply, sample_of
from tandem.qualify.client import LONG_WAIT, Endpoint
from tandem.qualify.reply import CHAT, Call
from tandem.qualify.reports.document import Block, Document, Table
from tandem.qualify.reports.plot import Plot
from tandem.qualify.reports.publish import Result, number, server_blocks, setup_sentence
from tandem.qualify.server import ServerFacts, describe

_TURN_FRAME_TOKENS = 32


class AgentLoad(msgspec.Struct):
    agents: int
    turns: int = 8
    turn_tokens: int = 2000
    """Of new text in each turn, as from a tool."""


class AgentsResult(Result):
    server: ServerFacts
    load: AgentLoad
    protocol: Protocol
    turns: list[list[Sample]] = msgspec.field(default_factory=list)
    """By turn, a sample from each agent that got there."""
    seconds: float = 0.0
    refused_fields: list[str] = msgspec.field(default_factory=list)
    faults: list[str] = msgspec.field(default_factory=list)
    remarks: list[str] = msgspec.field(default_factory=list)


async def measure_agents(
    endpoint: Endpoint, load: AgentLoad, protocol: Protocol, say: Callable[[str], None]
) -> AgentsResult:
    result = AgentsResult(await describe(endpoint), load, protocol, [[] for _ in range(load.turns)])
    [system_tokens] = protocol.prompt_tokens
    needed = system_tokens + load.turns * (load.turn_tokens + protocol.output_tokens + _TURN_FRAME_TOKENS)
    if (limit := result.server.max_context) and needed > limit:
        raise TandemError(
            f"The last turn needs about {needed:,} tokens of context and the server has {limit:,}. "
            "Lower --turns, --turn-tokens, --prompt-tokens or --output-tokens."
        )
    fields = protocol.request_fields()
    say(f"{endpoint.base}: warming up")
    warm_up = Call("warm-up", CHAT, fields | {"messages": [prompts.user("Hello.")], "max_tokens": 8})
    inspect_reply(await endpoint.send(warm_up, LONG_WAIT), result.faults, [])
    # A new first word keeps earlier runs out of the cache, on servers with no `cache_salt` too.
    system = " ".join([f"Run {secrets.token_hex(4)}.", *prompts.prose(system_tokens, random.Random(protocol.seed))])

    async def converse(agent: int) -> None:
        rng = random.Random(f"{protocol.seed} {agent}")
        messages = [{"role": "system", "content": system}]
        for turn, samples in enumerate(result.turns, 1):
            if result.faults:
                return
            text = " ".join(prompts.prose(load.turn_tokens, rng))
            messages = [*messages, prompts.user(f"{text}\n\nTell me a long story about the people and animals above.")]
            reply = await endpoint.send(Call("agent", CHAT, fields | {"messages": messages}), LONG_WAIT)
            inspect_reply(reply, result.faults, result.remarks)
            if not result.faults:
                samples.append(sample_of(reply))
            thought = dict.fromkeys(("reasoning", "reasoning_content"), reply.reasoning) if reply.reasoning else {}
            messages = [*messages, prompts.assistant(reply.text) | thought]
            if len(samples) == load.agents:
                say(f"{endpoint.base}: turn {turn} of {load.turns} is done")

    began = endpoint.clock()
    async with asyncio.TaskGroup() as group:
        for agent in range(load.agents):
            group.create_task(converse(agent))
    result.seconds, result.refused_fields = endpoint.clock() - began, sorted(endpoint.refused_fields)
    return result


def agents_document(result: AgentsResult) -> Document:
    load, protocol = result.load, result.protocol
    turns = [(turn, samples) for turn, samples in enumerate(result.turns, 1) if samples]
    every = [sample for _, samples in turns for sample in samples]
    rows, waits = [], []
    for turn, samples in turns:
        first_tokens = [sample.first_token_seconds for sample in samples if sample.first_token_seconds]
        tokens, wait = _median([sample.prompt_tokens for sample in samples]), _median(list(first_tokens))
        rates = [sample.decode_rate for sample in samples]
        timings = map(number, (wait, max(first_tokens, default=None), _median(rates)))
        rows.append([str(turn), f"{tokens:,.0f}" if tokens else "n/a", _hit_rate(samples), *timings])
        waits += [(turn, wait)] if wait else []
    generated = sum(sample.completion_tokens or 0 for sample in every)
    verdict = f"PASS: {len(every)} turns in {number(result.seconds)} s"
    if generated:
        verdict += f", {number(generated / result.seconds)} tok/s of output in all"
    summary: list[Block] = [
        f"FAIL: {'; '.join(dict.fromkeys(result.faults))}." if result.faults else f"{verdict}.",
        setup_sentence(result.server),
        f"{load.agents} at once, sharing a system message of about {protocol.prompt_tokens[0]:,} tokens. Each turn "
        f"adds about {load.turn_tokens:,} and asks for {protocol.output_tokens}. Figures are medians over the agents.",
        Table(["Turn", "Tokens in", "From the cache", "First token, s", "Slowest, s", "Decode, tok/s a stream"], rows),
        *result.remarks,
    ]
    if any(sample.cached_tokens is None for sample in every):
        summary.append("The server reports no cached_tokens, so its hits show only in the first token's time.")
    if result.refused_fields:
        summary.append(f"The server refused these fields, so they were left out: {', '.join(result.refused_fields)}.")
    details = [Plot("First token, s", "turn", {"median": list(waits)}), *server_blocks(result.server), result.byline]
    return Document(f"Agents on {result.server.identity.get('model')}", summary, details)


def _median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _hit_rate(samples: list[Sample]) -> str:
    tokens = sum(sample.prompt_tokens or 0 for sample in samples)
    if not tokens or any(sample.cached_tokens is None for sample in samples):
        return "n/a"
    return f"{sum(sample.cached_tokens or 0 for sample in samples) / tokens:.0%}"
