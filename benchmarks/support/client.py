"""Timed streaming requests with token-id prompts, so that no tokenizer is needed."""

import asyncio
import itertools
import json
import random
import time
from dataclasses import dataclass, field

import httpx

from tandem.qualify.client import Metrics

PROMPT = 8063
DEFAULT_SAMPLING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}


@dataclass
class Stream:
    """One streamed answer, with the time at which each piece came."""

    sent: float = 0.0
    prompt_tokens: int = 0
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    """When each piece came, and how many tokens had come by then."""
    tokens: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0][0] - self.sent

    @property
    def decode_seconds(self) -> float:
        return self.arrivals[-1][0] - self.arrivals[0][0]

    @property
    def decode_rate(self) -> float:
        return self.rate_between(self.arrivals[0][0], self.arrivals[-1][0])

    def rate_between(self, begin: float, end: float) -> float:
        inside = [arrival for arrival in self.arrivals if begin <= arrival[0] <= end]
        return (inside[-1][1] - inside[0][1]) / (inside[-1][0] - inside[0][0])

    def longest_gap(self, begin: float, end: float) -> float:
        times = [moment for moment, _ in self.arrivals]
        return max(later - earlier for earlier, later in itertools.pairwise(times) if later > begin and earlier < end)


def random_prompt(length: int, highest: int = 30_000) -> list[int]:
    return random.choices(range(100, highest), k=length)


async def stream(url: str, prompt: list[int], tokens: int, into: Stream | None = None, **fields: object) -> Stream:
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True, "return_token_ids": True}
    body |= {"stream_options": {"include_usage": True}, **DEFAULT_SAMPLING, **fields}
    result, content = into or Stream(), json.dumps(body)
    async with httpx.AsyncClient(timeout=900, trust_env=False, verify=False) as client:
        result.sent, result.prompt_tokens = time.perf_counter(), len(prompt)
        headers = {"content-type": "application/json"}
        async with client.stream("POST", f"{url}/v1/completions", content=content, headers=headers) as response:
            if response.is_error:
                raise RuntimeError((await response.aread()).decode())
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    _take(json.loads(line[6:]), result)
    if len(result.tokens) != tokens:
        raise RuntimeError(f"{tokens} tokens were asked for and {len(result.tokens)} came")
    return result


def one(url: str, prompt: list[int], tokens: int, **fields: object) -> Stream:
    return asyncio.run(stream(url, prompt, tokens, None, **fields))


def many(url: str, prompts: list[list[int]], tokens: int, **fields: object) -> list[Stream]:
    async def together() -> list[Stream]:
        return await asyncio.gather(*(stream(url, prompt, tokens, None, **fields) for prompt in prompts))

    return asyncio.run(together())


def status(url: str) -> dict:
    return httpx.get(f"{url}/status", trust_env=False, timeout=60).raise_for_status().json()


def counter(url: str, name: str) -> int:
    """Return a counter from /metrics, or 0 if the server does not have it."""
    text = httpx.get(f"{url}/metrics", trust_env=False, timeout=60).raise_for_status().text
    return int(Metrics(text).total(name) or 0)


def require_no_restart(url: str) -> None:
    if restarts := status(url)["restarts"]:
        raise RuntimeError(f"the workers restarted {restarts} time(s)")


def decode_together(streams: list[Stream]) -> bool:
    """Return whether there was a time during which every stream got several pieces."""
    begin, end = _joint_window(streams)
    return all(len([moment for moment, _ in s.arrivals if begin <= moment <= end]) > 2 for s in streams)


def _joint_window(streams: list[Stream]) -> tuple[float, float]:
    return max(s.arrivals[0][0] for s in streams), min(s.arrivals[-1][0] for s in streams)


def joint_rate(streams: list[Stream]) -> float:
    """Tokens a second, while every stream is decoding."""
    if not decode_together(streams):
        raise RuntimeError(f"the {len(streams)} streams never all decoded at once")
    begin, end = _joint_window(streams)
    return sum(s.rate_between(begin, end) for s in streams)


def joint_step_seconds(streams: list[Stream]) -> float:
    """A step's time while every stream is decoding. Random weights accept hardly a draft, and that is corrected for."""
    tokens_per_step = sum(len(s.tokens) - 1 for s in streams) / sum(len(s.tokens) - 1 - s.accepted for s in streams)
    return len(streams) * tokens_per_step / joint_rate(streams)


def _take(event: dict, result: Stream) -> None:
    if "error" in event:
        raise RuntimeError(event["error"])
    for choice in event["choices"]:
        if choice.get("token_ids"):
            result.tokens += choice["token_ids"]
            result.arrivals.append((time.perf_counter(), len(result.tokens)))
    if event.get("usage"):
        result.cached_tokens = event["usage"]["prompt_tokens_details"]["cached_tokens"]
    result.drafted = event.get("timings", {}).get("draft_n", result.drafted)
    result.accepted = event.get("timings", {}).get("draft_n_accepted", result.accepted)
