"""Starts a deployment's workers, sends one request, and stops them."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

from tandem.contracts.deployment import Deployment
from tandem.contracts.request import Request
from tandem.engine.engine import AsyncEngine
from tandem.engine.interface import Engine
from tandem.errors import TandemError

_PROMPT_TOKENS = 200


@dataclass
class Outcome:
    """What one start gave: the engine's status, and either an error or the figures of the test request."""

    error: str | None = None
    status: dict[str, Any] | None = None
    answer: dict[str, Any] | None = None


def serve_once(replicas: list[Deployment], answer_tokens: int) -> Outcome:
    """Start the workers, answer one request, and stop them. An error is returned in the outcome, not raised."""
    outcome = Outcome()
    with contextlib.closing(AsyncEngine(*replicas)) as engine:
        try:
            engine.start()
            outcome.answer = asyncio.run(_ask(engine, replicas[0].config.vocab_size, answer_tokens))
        except TandemError as error:
            outcome.error = str(error)
        outcome.status = engine.status()
    return outcome


async def _ask(engine: Engine, vocab_size: int, answer_tokens: int) -> dict[str, Any]:
    """Time one request, which exercises prefill, decode and drafting. It sends token ids, so it needs no tokenizer."""
    answer = min(answer_tokens, engine.max_model_len // 2)
    prompt = [(7 * index + 1) % vocab_size for index in range(min(_PROMPT_TOKENS, engine.max_model_len - answer))]
    began, arrivals = time.perf_counter(), []
    async for update in engine.submit(Request(prompt, answer)):
        arrivals += [time.perf_counter()] * len(update.tokens)
        if update.finish_reason in ("error", "abort"):
            raise TandemError(f"The workers started, but a test request failed: {update.error}")
    warm = arrivals[len(arrivals) // 4 :]
    return {
        "prompt_tokens": len(prompt),
        "output_tokens": len(arrivals),
        "seconds": round(time.perf_counter() - began, 3),
        "ms_per_token": round((warm[-1] - warm[0]) * 1000 / (len(warm) - 1), 3) if len(warm) > 1 else None,
    }
