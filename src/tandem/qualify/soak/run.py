"""Keeps a server under load for a long time, and records every sign that its output has gone bad."""

import asyncio
import contextlib
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from tandem.qualify import prompts
from tandem.qualify.client import LONG_WAIT, LOOKUP_TIMEOUT, Endpoint, Unavailable
from tandem.qualify.detectors import examine
from tandem.qualify.judge import Judge
from tandem.qualify.reply import Call, Fault, Reply
from tandem.qualify.server import ServerFacts, describe, differences
from tandem.qualify.soak import proxy, traffic
from tandem.qualify.soak.log import Calibrated, Covered, Identity, Note, SoakLog, Start
from tandem.qualify.units import span_text


@dataclass(frozen=True)
class SoakPlan:
    """The options of `tandem soak`."""

    duration: float
    out: Path
    streams: int = 4
    pause: float = 0.1
    max_context: int = 32_768
    probe_interval: float | None = None
    stall_timeout: float | None = None
    give_up_after: float | None = None
    max_incidents: int = 100
    proxy_port: int | None = None
    store_text: bool = False

    @property
    def probe_every(self) -> float:
        return self.probe_interval or min(self.duration / 8, 600)

    @property
    def outage_limit(self) -> float:
        return self.give_up_after or min(max(self.duration / 4, 5), 3600)


class Soak:
    """Runs one soak: it sends the load and the probes, and logs covered time and incidents."""

    def __init__(self, endpoint: Endpoint, plan: SoakPlan, say: Callable[[str], None]) -> None:
        self.endpoint = endpoint
        self.plan = plan
        self.say = say
        self.log = SoakLog(plan.out)
        self.facts = ServerFacts()
        self.began = False
        self.incidents = 0
        """In this run, over every identity."""
        self._judge = self._new_judge()
        self._stop = asyncio.Event()
        self._changed = False
        self._span = Covered(0.0)
        self._timed: list[Reply] = []
        self._covered_until = self._last_answer = endpoint.clock()
        self._failing = False

    async def run(self) -> None:
        """Returns when the duration is covered, the incidents are too many, or the server has stayed away."""
        self.facts = await describe(self.endpoint)
        if not self.log.counts or not self.log.count.baseline or self._differences(self.facts):
            await self._judge.warm_up()
        self.log.claim()
        async with contextlib.AsyncExitStack() as stack:
            if self.plan.proxy_port is not None:
                address = await stack.enter_async_context(
                    proxy.serving(self.endpoint, self.plan.proxy_port, self._observe_live)
                )
                self.say(f"Point your clients at {address}")
            while True:
                try:
                    await self._run_count()
                finally:
                    self._flush()
                if not self._changed:
                    return

    def _new_judge(self) -> Judge:
        stall = min(max(self.plan.duration / 4, 5), 120)
        return Judge(self.endpoint, stall, self.plan.streams + 1, self.plan.stall_timeout)

    def _differences(self, facts: ServerFacts) -> list[str]:
        return differences(self.log.count.identity, facts.identity) if self.log.counts else []

    async def _run_count(self) -> None:
        self._stop.clear()
        self._changed = False
        self._judge = self._new_judge()
        if (changed := self._differences(self.facts)) or not self.log.counts:
            self.log.append(Identity(self.facts.identity, changed))
        if changed:
            self.say(f"The server's identity changed ({', '.join(changed)}): a new count starts.")
        elif self.log.count.starts:
            self.say(f"Resuming with {span_text(self.log.count.seconds)} covered.")
        process = psutil.Process()
        self.log.append(Start(self.plan.duration, self.plan.streams, process.pid, process.create_time()))
        self.began = True
        self._covered_until = self._last_answer = self.endpoint.clock()
        if baseline := self.log.count.baseline:  # A server that has rotted since must not set a new standard.
            self._judge.baseline = baseline
        else:
            await self._calibrate()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._probe())
            group.create_task(self._keep_log())
            for _ in range(self.plan.streams):
                group.create_task(self._converse())

    async def _calibrate(self) -> None:
        judge, clock = self._judge, self.endpoint.clock
        exchanges = await judge.calibrate()
        for call, reply in exchanges:
            await self._settle(call, reply, await judge.verdict(call, reply))
        longest = self.facts.usable_context(self.plan.max_context)
        judge.baseline.context = min(judge.baseline.context, longest)
        deadline = clock() + self.plan.duration / 8
        for tokens in prompts.context_ladder(longest):
            if self._failing or clock() > deadline:
                break
            call = prompts.recall(tokens, random.Random(tokens))
            reply = await judge.first(call)
            if reply.refused:
                break
            await self._settle(call, reply, await judge.verdict(call, reply))
            if not prompts.is_right(call, reply):
                break
            judge.baseline.context = tokens
        self.log.append(Calibrated(judge.baseline))
        self.say(
            f"Prompts go up to about {judge.baseline.context:,} tokens; a stall is {judge.stall:.0f} s of silence."
        )
        if wrong := judge.baseline.wrong_from_start:
            self.say(f"Wrong from the start, so not counted as corruption: {', '.join(wrong)}.")

    async def _converse(self) -> None:
        rng = random.Random()
        while not self._stop.is_set():
            turns = traffic.conversation(rng, min(self._judge.baseline.context, self.plan.max_context))
            with contextlib.suppress(StopIteration):
                call = next(turns)
                while True:
                    reply = await self._judge.send(call)
                    fault = await self._judge.verdict(call, reply)
                    await self._settle(call, reply, fault)
                    await self._rest(max(self.plan.pause, self.plan.probe_every / 4 if fault else 0))
                    if fault or self._stop.is_set():
                        break
                    call = turns.send(reply)

    async def _probe(self) -> None:
        """Run a round of probes at the start, at every interval and at the end."""
        while True:
            last = self._stop.is_set()
            await self._look_at_server()
            if self._changed:
                return
            if fault := await self.endpoint.health(min(self._judge.stall, LOOKUP_TIMEOUT)):
                await self._settle(None, None, fault)
            for call in prompts.chat_probes():
                reply = await self._judge.send(call)
                known = self._judge.baseline.probes.get(call.name, False)
                await self._settle(call, reply, await self._judge.verdict(call, reply, known))
                if reply.failure:
                    break
            else:
                self._span.probe_rounds += 1
            await self._rest(self.plan.probe_every)
            if last or (self._stop.is_set() and (self._failing or self.incidents)):
                return

    async def _keep_log(self) -> None:
        said = self.endpoint.clock()
        while not self._stop.is_set():
            await self._rest(min(self.plan.duration / 25, 60))
            self._flush()
            if self.endpoint.clock() - said >= self.plan.probe_every:
                said, count = self.endpoint.clock(), self.log.count
                self.say(
                    f"{span_text(count.seconds)} of {span_text(self.plan.duration)} covered, "
                    f"{count.total('requests'):,} requests, {len(count.incidents)} incidents"
                )

    async def _rest(self, seconds: float) -> None:
        await asyncio.sleep(0)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), seconds)

    async def _look_at_server(self) -> None:
        try:
            facts = await describe(self.endpoint, min(self._judge.stall, LOOKUP_TIMEOUT))
        except Unavailable:
            return
        if self._differences(facts):
            self._changed = True
            self._stop.set()
        elif facts.restarts > self.facts.restarts:
            self._note(f"The server restarted its workers ({facts.restarts} restarts since it began).")
        self.facts = facts

    async def _settle(self, call: Call | None, reply: Reply | None, fault: Fault | None) -> None:
        if fault:  # Another server at the same address is no fault of the one being counted.
            await self._look_at_server()
        if self._changed:
            return
        if reply:
            self._account(reply)
        if fault:
            self._record(fault, call, reply, keep_text=True)

    def _observe_live(self, call: Call, reply: Reply) -> None:
        """Judge a reply to the user's own request.

        Such a request is never sent again, and a slow first token may be due to a long prompt.
        """
        if reply.refused or not self.began:
            return
        silence = max([*reply.gaps, reply.ended - reply.arrivals[-1]]) if reply.arrivals else 0.0
        waited = reply.first_token_seconds or reply.ended - reply.started
        fault = examine(call, reply, proxy.prompt_text(call.body))
        if silence > self._judge.stall or (call.body.get("stream") and waited > (self.plan.stall_timeout or LONG_WAIT)):
            fault = Fault("stall", f"no output for {max(silence, waited):.3g} s")
        elif reply.finish_reason is None and not reply.failure and fault and fault.kind != "wall":
            fault = None  # The client hung up.
        if fault and fault.kind == "server error" and not self.plan.store_text:
            fault = Fault(fault.kind, f"HTTP {reply.status}")  # The message may quote the request.
        self._span.live_requests += 1
        if fault:
            self._record(fault, call, reply, self.plan.store_text)

    def _account(self, reply: Reply) -> None:
        """Time counts when an answered request, or the planned rest before it, spans it."""
        self._failing = reply.failure is not None
        if self._failing:
            self._covered_until = max(self._covered_until, reply.ended)
            if reply.ended - self._last_answer > self.plan.outage_limit and not self._stop.is_set():
                self._note(f"Stopped: no complete answer for {span_text(reply.ended - self._last_answer)}.")
                self._stop.set()
            return
        rest = self.plan.pause if self.plan.streams else self.plan.probe_every
        self._span.seconds += max(0.0, reply.ended - max(self._covered_until, reply.started - rest - 1))
        self._covered_until = self._last_answer = max(self._covered_until, reply.ended)
        self._span.requests += 1
        self._span.tokens += reply.completion_tokens or 0
        self._timed.append(reply)
        if self.log.count.seconds + self._span.seconds >= self.plan.duration:
            self._stop.set()

    def _record(self, fault: Fault, call: Call | None, reply: Reply | None, keep_text: bool) -> None:
        self._flush()
        incident = self.log.add_incident(fault, call, reply, keep_text)
        self.incidents += 1
        self.say(f"INCIDENT {fault} ({incident.request})" + (f" -> {incident.file}" if incident.file else ""))
        if self.incidents == self.plan.max_incidents:
            self._note(f"Stopped at the limit of {self.incidents} on incidents.")
            self._stop.set()

    def _note(self, text: str) -> None:
        self.log.append(Note(text))
        self.say(text)

    def _flush(self) -> None:
        span, timed = self._span, self._timed
        if not span.requests and not span.live_requests:
            return
        rates = [reply.decode_rate for reply in timed if reply.decode_rate]
        waits = [reply.first_token_seconds for reply in timed if reply.first_token_seconds]
        span.decode_rate = round(statistics.median(rates), 2) if rates else None
        span.first_token_seconds = round(statistics.median(waits), 4) if waits else None
        span.excused, self._judge.excused = self._judge.excused, 0
        self.log.append(span)
        self._span, self._timed = Covered(0.0), []
