"""Sends the requests that every candidate gets: questions with known answers, and then timed rounds.

The rounds are sized once, from the first server's speed, so that the search fits its duration on any hardware. Every
later candidate gets the same rounds.
"""

import asyncio
import json
import random
import secrets
from collections.abc import AsyncGenerator, Awaitable, Iterable
from dataclasses import dataclass

import msgspec

from tandem.errors import TandemError
from tandem.qualify import prompts
from tandem.qualify.agents import OUTPUT_TOKENS, TURN_FRAME_TOKENS, TURN_TOKENS, Agent
from tandem.qualify.bench import Protocol, bench_call, inspect_reply, metrics_after, own_batches
from tandem.qualify.client import LONG_WAIT, Endpoint
from tandem.qualify.drafts import Drafts, drafts_between
from tandem.qualify.prompt_file import PromptFile
from tandem.qualify.reply import Call, Reply

ROUNDS = 3
_SYSTEM_TOKENS = 44_000
"""With three turns after it, this gives real agents' median context of 49K."""
_SYSTEM_SHARE = 0.4
"""The most of a trial's measuring time that goes to reading the system message. The rounds get the rest."""
_STALL_SECONDS = 120.0
_WARM_UP_TOKENS = 16
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class TrafficOptions:
    """What the user said of the traffic. A size that is None is chosen by `size_traffic`."""

    agents: int
    own: PromptFile | None = None
    system_tokens: int | None = None
    turn_tokens: int | None = None
    output_tokens: int | None = None


class Traffic(msgspec.Struct):
    """The size of the rounds. A round is one turn of every agent, or one pass over some of the user's prompts."""

    agents: int
    output_tokens: int
    system_tokens: int = 0
    turn_tokens: int = 0
    own_prompts: int = 0
    """How many of the user's prompts a round sends, or 0 for agents' traffic."""

    @property
    def context(self) -> int:
        """Return the context that the last round needs. For the user's prompts, only the answers are counted."""
        if self.own_prompts:
            return self.output_tokens
        return self.system_tokens + ROUNDS * (self.turn_tokens + self.output_tokens + TURN_FRAME_TOKENS)


class Round(msgspec.Struct):
    """The result of one round."""

    tokens_per_second: float
    """The output of all streams, over the round's whole time with its prefills."""
    drafts: Drafts | None = None


async def count_known_answers(endpoint: Endpoint) -> int:
    """Ask the questions with known answers all at once, and return how many the server gets right."""
    calls = prompts.chat_probes()
    replies = await _checked(_send(endpoint, call) for call in calls)
    return len([call for call, reply in zip(calls, replies, strict=True) if prompts.is_right(call, reply)])


async def size_traffic(endpoint: Endpoint, options: TrafficOptions, seconds: float, max_context: int) -> Traffic:
    """Time a prefill and some decode steps, and shrink real agents' traffic until it takes about `seconds`.

    A turn's input and output shrink by the same factor, which keeps the weight of prefill against decode.
    """
    prefill_rate, step_seconds = await _pace(endpoint, options.agents, max_context)
    if options.own:
        requests, round_seconds = options.own.requests, seconds / ROUNDS
        mean_tokens = len(json.dumps(requests)) / len(requests) / _CHARACTERS_PER_TOKEN
        prefill_seconds = options.agents * mean_tokens / prefill_rate
        affordable = int(max(round_seconds - prefill_seconds, round_seconds / 2) / step_seconds)
        output = options.output_tokens or max(_WARM_UP_TOKENS, min(OUTPUT_TOKENS, max_context // 4, affordable))
        batches = max(1, int(round_seconds / (prefill_seconds + output * step_seconds)))
        return Traffic(options.agents, output, own_prompts=min(len(requests), batches * options.agents))

    full_round_seconds = options.agents * TURN_TOKENS / prefill_rate + OUTPUT_TOKENS * step_seconds
    scale = min(
        1.0,
        (1 - _SYSTEM_SHARE) * seconds / (ROUNDS * full_round_seconds),
        max_context / 2 / (ROUNDS * (TURN_TOKENS + OUTPUT_TOKENS)),
    )
    traffic = Traffic(
        options.agents,
        output_tokens=options.output_tokens or max(_WARM_UP_TOKENS, int(scale * OUTPUT_TOKENS)),
        turn_tokens=options.turn_tokens or max(_WARM_UP_TOKENS, int(scale * TURN_TOKENS)),
    )
    room = 0.8 * max_context - traffic.context  # Some vocabularies need more tokens for the generated text.
    affordable = int(min(_SYSTEM_TOKENS, _SYSTEM_SHARE * seconds * prefill_rate, room))
    traffic.system_tokens = options.system_tokens or max(_WARM_UP_TOKENS, affordable)
    return traffic


async def run_rounds(
    endpoint: Endpoint, traffic: Traffic, own: PromptFile | None, seed: int
) -> AsyncGenerator[Round, None]:
    """Warm the server up, then yield `ROUNDS` rounds. Raises TandemError if a reply is faulty."""
    system = " ".join(prompts.prose(traffic.system_tokens, random.Random(seed)))
    agents = [Agent(endpoint, system, f"{seed} {index}") for index in range(traffic.agents)]

    async def one_round(number: int) -> list[Reply]:
        """Round 0 is the warm-up. It also puts the system message in the cache, where running agents have it."""
        output_tokens = traffic.output_tokens if number else _WARM_UP_TOKENS
        protocol = Protocol(output_tokens=output_tokens, seed=seed + number, prompts_hash=own.digest if own else None)
        if own is None:
            tokens, fields = traffic.turn_tokens if number else 1, protocol.request_fields()
            return await _checked(agent.take_turn(tokens, fields, _STALL_SECONDS) for agent in agents)
        spread = [own.requests[at * len(own.requests) // traffic.own_prompts] for at in range(traffic.own_prompts)]
        batches = own_batches(protocol, PromptFile(spread), traffic.agents)
        replies = []
        for calls in batches if number else batches[:1]:
            replies += await _checked(_send(endpoint, call) for call in calls)
        return replies

    before = await endpoint.metrics()
    for number in range(ROUNDS + 1):
        began = endpoint.clock()
        replies = await one_round(number)
        seconds = endpoint.clock() - began
        after = await metrics_after(endpoint, before, len(replies))
        tokens = sum(reply.completion_tokens or 0 for reply in replies)
        if number:
            yield Round(tokens / seconds, drafts_between(before, after, tokens))
        before = after


async def _pace(endpoint: Endpoint, streams: int, max_context: int) -> tuple[float, float]:
    """Return the prefill's tokens a second, and the seconds that each stream waits for a token."""
    for tokens in (128, 512, 2048, 8192):
        [reply] = await _checked([_send(endpoint, bench_call(Protocol(output_tokens=_WARM_UP_TOKENS), tokens))])
        prefill_seconds = reply.first_token_seconds or reply.ended - reply.started
        if prefill_seconds > 0.5 or 8 * tokens > max_context:
            break
    protocol = Protocol(output_tokens=3 * _WARM_UP_TOKENS)
    replies = await _checked(_send(endpoint, bench_call(protocol, 1, stream)) for stream in range(streams))
    decode_seconds = max(reply.ended for reply in replies) - min(
        (reply.arrivals or [reply.started])[0] for reply in replies
    )
    return tokens / prefill_seconds, max(decode_seconds, 1e-3) / protocol.output_tokens


async def _send(endpoint: Endpoint, call: Call) -> Reply:
    return await endpoint.send(endpoint.uncached(call, secrets.token_hex(16)), _STALL_SECONDS, LONG_WAIT)


async def _checked(requests: Iterable[Awaitable[Reply]]) -> list[Reply]:
    """Run the requests at once. Raises TandemError for an error, a stall, or the text that NaN produces."""
    replies = await asyncio.gather(*requests)
    faults = [str(reply.failure) for reply in replies if reply.failure]
    for reply in replies:
        if reply.output and not reply.failure:
            inspect_reply(reply, faults, remarks=[])
    if faults:
        raise TandemError(faults[0])
    return replies
