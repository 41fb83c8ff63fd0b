"""Sends the requests of `tandem qualify`'s checks, watches every reply, and compares pairs of replies."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Literal

import msgspec

from tandem.qualify import prompts
from tandem.qualify.client import Endpoint
from tandem.qualify.judge import Judge
from tandem.qualify.reply import CHAT, Call, Fault, Reply
from tandem.qualify.server import ServerFacts

Status = Literal["PASS", "FAIL", "NOT RUN"]
Outcome = tuple[Status, str]
Match = Literal["same", "near-tie", "unexplained"]

# Two tokens this close in log-probability swap places with the order of a sum in 16 bits.
NEAR_TIE = 0.25


class CheckEnded(Exception):
    """Ends a check early, with its outcome."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.outcome: Outcome = (status, detail)


class Acceptance(msgspec.Struct):
    """How many drafted tokens were accepted in one kind of text."""

    text: str
    steps: int
    drafted: int
    accepted: int
    by_position: list[float]
    """The share of steps in which the first, the second, ... drafted token was accepted."""


@dataclass(frozen=True)
class QualifyPlan:
    """The options of `tandem qualify`."""

    out: Path
    soak: Path
    streams: int = 4
    max_context: int | None = None
    require_recall: bool = False
    stall_timeout: float | None = None
    skip: tuple[str, ...] = ()


@dataclass
class Session:
    """The state that the checks of one `tandem qualify` run share."""

    judge: Judge
    server: ServerFacts
    plan: QualifyPlan
    reference: Endpoint | None = None
    known: list[Call] = field(default_factory=list)
    """The calls that the model answered rightly when first asked."""
    recalled: int = 0
    """The longest prompt, in tokens, in which the model found a code."""
    faults: list[tuple[Fault, Call, Reply]] = field(default_factory=list)
    acceptance: list[Acceptance] = field(default_factory=list)

    @property
    def endpoint(self) -> Endpoint:
        return self.judge.endpoint

    def fresh(self, call: Call) -> Call:
        return self.endpoint.uncached(call, secrets.token_hex(16))

    async def ask(self, call: Call, known: bool = False, optional: str | None = None) -> Reply:
        """Send a request, and fail the check on any fault.

        If the server refuses an `optional` feature, the check is not run.
        """
        reply = await self.judge.first(call)
        if optional and reply.failure and (reply.refused or _says_unsupported(reply)):
            raise CheckEnded("NOT RUN", f"the server does not take {optional} ({reply.failure.detail})")
        await self.watch(call, reply, known)
        return reply

    async def ask_together(self, calls: Sequence[Call]) -> list[Reply]:
        replies = await asyncio.gather(*(self.judge.send(call) for call in calls))
        for call, reply in zip(calls, replies, strict=True):
            await self.watch(call, reply)
        return replies

    async def watch(self, call: Call, reply: Reply, known: bool = False) -> None:
        if fault := await self.judge.verdict(call, reply, known):
            raise self.failure(fault, call, reply)

    def failure(self, fault: Fault, call: Call, reply: Reply) -> CheckEnded:
        self.faults.append((fault, call, reply))
        quote = f"; it ends {reply.output[-60:]!r}" if reply.output else ""
        return CheckEnded("FAIL", f"{fault} ({call.name}{quote})")

    async def require_same(self, call: Call, first: Reply, second: Reply, when: str, strict: bool = True) -> Match:
        """Fail the check unless two greedy replies are equal, or part only at a near tie.

        Without log-probabilities to show one, parting fails a `strict` check, and any other if it changes the answer.
        """
        if first.output == second.output:
            return "same"
        at = next(i for i, (a, b) in enumerate(zip_longest(first.output, second.output)) if a != b)
        margin = await self._margin(call, at)
        if margin is not None and margin <= NEAR_TIE:
            return "near-tie"
        if margin is None and not strict and prompts.is_right(call, first) == prompts.is_right(call, second):
            return "unexplained"
        detail = f"{when}, the text parts at character {at} from {first.output[max(0, at - 20) : at + 20]!r}"
        raise self.failure(Fault("wrong answer", detail), call, second)

    async def _margin(self, call: Call, position: int) -> float | None:
        """Return the smallest lead of the model's choice over its second, among the tokens around a character."""
        fields = {"logprobs": True, "top_logprobs": 2} if call.route == CHAT else {"logprobs": 2}
        reply = await self.judge.first(self.fresh(call).amended(**fields))
        nearby, start = [], 0
        for token, margin in reply.margins:
            if start <= position + 1 and position - 1 <= start + len(token):
                nearby.append(margin)
            start += len(token)
        return min(nearby, default=None)


def _says_unsupported(reply: Reply) -> bool:
    """Return whether the server says that it lacks a feature. llama.cpp says so with HTTP 500."""
    return reply.failure is not None and reply.status == 500 and "support" in reply.failure.detail
