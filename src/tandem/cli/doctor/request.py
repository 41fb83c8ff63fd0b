"""Starts a deployment's workers, times test requests, and stops the workers."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

from tandem.contracts.deployment import Deployment
from tandem.contracts.request import Request
from tandem.engine.engine import AsyncEngine
from tandem.engine.fault_record import SaveFault
from tandem.engine.interface import Engine
from tandem.errors import TandemError

_PROMPT_TOKENS = 200


@dataclass
class Outcome:
    """What one start gave: the engine's status, and either an error or the figures of the test request."""

    error: str | None = None
    status: dict[str, Any] | None = None
    answer: dict[str, Any] | None = None
    prefill_seconds: float | None = None
    """The time to the first token of a long prompt, if one was sent."""


def serve_once(
    replicas: list[Deployment], answer_tokens: int, save_fault: SaveFault | None, prefill_tokens: int = 0
) -> Outcome:
    """Start the workers, answer one request, and stop them. An error is returned in the outcome, not raised.

    With `prefill_tokens`, a prompt of that length is timed too.
    """
    outcome, vocab_size = Outcome(), replicas[0].config.vocab_size
    with contextlib.closing(AsyncEngine(*replicas, save_fault=save_fault)) as engine:
        try:
            engine.start()
            outcome.answer = asyncio.run(_ask(engine, vocab_size, answer_tokens))
            if prefill_tokens:
                outcome.prefill_seconds = asyncio.run(_time_prefill(engine, vocab_size, prefill_tokens))
        except TandemError as error:
            outcome.error = str(error)
        outcome.status = engine.status()
    return outcome


async def _ask(engine: Engine, vocab_size: int, answer_tokens: int) -> dict[str, Any]:
    """Time one request, which exercises prefill, decode and drafting. It sends token ids, so it needs no tokenizer."""
    answer = min(answer_tokens, engine.max_model_len // 2)
    prompt = [(7 * index + 1) % vocab_size for index in range(min(_PROMPT_TOKENS, engine.max_model_len - answer))]
    arrivals = await _token_times(engine, Request(prompt, answer))
    warm = arrivals[len(arrivals) // 4 :]
    return {
        "prompt_tokens": len(prompt),
        "output_tokens": len(arrivals),
        "seconds": round(arrivals[-1], 3),
        "ms_per_token": round((warm[-1] - warm[0]) * 1000 / (len(warm) - 1), 3) if len(warm) > 1 else None,
    }


async def _time_prefill(engine: Engine, vocab_size: int, tokens: int) -> float:
    """Return the better of two times to the first token. The prompts begin differently, so neither is cached."""
    prompts = [[(7 * index + first) % vocab_size for index in range(tokens)] for first in (2, 3)]
    return min([(await _token_times(engine, Request(prompt, 1)))[0] for prompt in prompts])


async def _token_times(engine: Engine, request: Request) -> list[float]:
    """Return the seconds from the request's submission to each of its tokens."""
    began, arrivals = time.perf_counter(), []
    async for update in engine.submit(request):
        arrivals += [time.perf_counter() - began] * len(update.tokens)
        if update.finish_reason in ("error", "abort"):
            raise TandemError(f"The workers started, but a test request failed: {update.error}")
    return arrivals
