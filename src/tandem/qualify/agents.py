"""Makes load as agents do: conversations that grow by a turn at a time, and depend on the prefix cache."""

import asyncio
import random
import secrets
import statistics
from collections.abc import Callable
from typing import Any

import msgspec

from tandem.errors import TandemError
from tandem.qualify import drafts, prompts
from tandem.qualify.bench import Protocol, Sample, inspect_reply, metrics_after, output_tokens, sample_of
from tandem.qualify.client import LONG_WAIT, Endpoint
from tandem.qualify.drafts import Drafts
from tandem.qualify.reply import CHAT, Call, Reply
from tandem.qualify.reports.document import Block, Document, Table
from tandem.qualify.reports.plot import Plot
from tandem.qualify.reports.publish import Result, number, server_blocks, setup_sentence
from tandem.qualify.server import ServerFacts, describe

TURN_FRAME_TOKENS = 32
# These sizes follow an owner's published traces of coding agents on Qwen3.8-27B: a mean turn has about 1,950 new tokens
# in and 1,400 out, at a median context of 49K. Eight such turns after this system message have that median.
SYSTEM_TOKENS = 35_000
TURN_TOKENS = 1950
OUTPUT_TOKENS = 1400


class AgentLoad(msgspec.Struct):
    """How many conversations run at once, and how they grow."""

    agents: int
    turns: int = 8
    turn_tokens: int = TURN_TOKENS
    """Of new text in each turn, as from a tool."""

    def growth(self, output_tokens: int) -> int:
        """Return the tokens that all turns add to one conversation."""
        return self.turns * (self.turn_tokens + output_tokens + TURN_FRAME_TOKENS)


class Agent:
    """One conversation. Each turn sends all earlier turns again with some new text, as a coding agent does."""

    def __init__(self, endpoint: Endpoint, system: str, seed: str) -> None:
        self._endpoint = endpoint
        self._rng = random.Random(seed)
        self._messages = [{"role": "system", "content": system}]

    async def take_turn(self, tokens: int, fields: dict[str, Any], stall: float = LONG_WAIT) -> Reply:
        text = " ".join(prompts.prose(tokens, self._rng))
        asked = [*self._messages, prompts.user(f"{text}\n\nTell me a long story about the people and animals above.")]
        reply = await self._endpoint.send(Call("agent", CHAT, fields | {"messages": asked}), stall, LONG_WAIT)
        thought = dict.fromkeys(("reasoning", "reasoning_content"), reply.reasoning) if reply.reasoning else {}
        self._messages = [*asked, prompts.assistant(reply.text) | thought]
        return reply


class AgentsResult(Result):
    """The report of `tandem bench --agents`."""

    server: ServerFacts
    load: AgentLoad
    protocol: Protocol
    turns: list[list[Sample]] = msgspec.field(default_factory=list)
    """By turn, a sample from each agent that got there."""
    seconds: float = 0.0
    refused_fields: list[str] = msgspec.field(default_factory=list)
    faults: list[str] = msgspec.field(default_factory=list)
    remarks: list[str] = msgspec.field(default_factory=list)
    drafts: Drafts | None = None


def default_system_tokens(load: AgentLoad, output_tokens: int, max_context: int | None) -> int:
    """Return the usual length of the system message, or less if the last turn would not fit the server's context."""
    if max_context is None:
        return SYSTEM_TOKENS
    # The margin is for the chat template, and for vocabularies that need more tokens for the generated text.
    return max(1, min(SYSTEM_TOKENS, int(0.9 * max_context) - load.growth(output_tokens)))


async def measure_agents(
    endpoint: Endpoint, load: AgentLoad, protocol: Protocol, say: Callable[[str], None]
) -> AgentsResult:
    result = AgentsResult(await describe(endpoint), load, protocol, [[] for _ in range(load.turns)])
    [system_tokens] = protocol.prompt_tokens
    needed = system_tokens + load.growth(protocol.output_tokens)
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

    async def converse(index: int) -> None:
        agent = Agent(endpoint, system, f"{protocol.seed} {index}")
        for turn, samples in enumerate(result.turns, 1):
            if result.faults:
                return
            reply = await agent.take_turn(load.turn_tokens, fields)
            inspect_reply(reply, result.faults, result.remarks)
            if not result.faults:
                samples.append(sample_of(reply))
            if len(samples) == load.agents:
                say(f"{endpoint.base}: turn {turn} of {load.turns} is done")

    before = await endpoint.metrics()
    began = endpoint.clock()
    async with asyncio.TaskGroup() as group:
        for index in range(load.agents):
            group.create_task(converse(index))
    result.seconds, result.refused_fields = endpoint.clock() - began, sorted(endpoint.refused_fields)
    every = [sample for samples in result.turns for sample in samples]
    after = await metrics_after(endpoint, before, len(every))
    result.drafts = drafts.drafts_between(before, after, output_tokens(every))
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
    generated = output_tokens(every)
    verdict = f"PASS: {len(every)} turns in {number(result.seconds)} s"
    if generated:
        verdict += f", {number(generated / result.seconds)} tok/s of output in all"
    summary: list[Block] = [
        f"FAIL: {'; '.join(dict.fromkeys(result.faults))}." if result.faults else f"{verdict}.",
        setup_sentence(result.server),
        f"{load.agents} at once, sharing a system message of about {protocol.prompt_tokens[0]:,} tokens. Each turn "
        f"adds about {load.turn_tokens:,} and asks for {protocol.output_tokens}. Figures are medians over the agents.",
        Table(["Turn", "Tokens in", "From the cache", "First token, s", "Slowest, s", "Decode, tok/s a stream"], rows),
        Table(list(drafts.COLUMNS), [drafts.draft_cells([result.drafts])]),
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
