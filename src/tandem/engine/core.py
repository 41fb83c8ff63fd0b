"""The engine's thread: feeds plans to the worker group, takes results, runs the canary and recovers from faults.

Other threads reach it only through `post`. It sleeps until an event comes or a deadline falls due.
"""

import dataclasses
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from msgspec.structs import replace

from tandem.contracts.deployment import Deployment
from tandem.contracts.messages import GRAPHS, Ready
from tandem.contracts.step import StepOutput, StepPlan
from tandem.engine.canary import Canary, Verdict
from tandem.engine.faults import Fault
from tandem.engine.restart_policy import RestartPolicy
from tandem.engine.supervisor import Supervisor
from tandem.engine.worker_group import WorkerGroup
from tandem.scheduler.grammar import GrammarMasks
from tandem.scheduler.scheduler import Scheduler

log = logging.getLogger("tandem")


class EngineCore:
    def __init__(self, deployment: Deployment) -> None:
        stages = deployment.pp_size
        caching = deployment.settings.enable_prefix_caching
        self.scheduler = Scheduler(
            deployment.capacity, deployment.config.vocab_size, stages, caching, self._run_grammar
        )
        self.supervisor = Supervisor(deployment, lambda group, result: self.post(partial(self._take, group, result)))
        self.unhealthy_reason: str | None = "The workers are starting."
        self.readies: list[Ready] = []
        self.started = False
        self.restarts = 0
        self.canary = Canary(deployment)
        self._deployment = deployment
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._grammar_threads = ThreadPoolExecutor(deployment.capacity.max_num_seqs, "tandem-constraint")
        self._group: WorkerGroup | None = None
        self._step = 0
        self._in_flight: deque[Callable[[StepOutput], None]] = deque()
        self._step_deadline = math.inf
        self._policy = RestartPolicy()
        self._canary_passed = False
        """No plan starts while this is false: the canary must pass first."""

    def post(self, event: Callable[[], None]) -> None:
        self._events.put(event)

    def begin(self) -> None:
        self._replace_workers(0.0)

    def close(self, error: str = "") -> None:
        self.supervisor.close(error)
        self._grammar_threads.shutdown(wait=False, cancel_futures=True)

    def turn(self) -> None:
        """Wait for something to happen, and deal with it. Raises TandemError to give up for good."""
        wake_at = min(self._step_deadline, self.canary.due, self.scheduler.decodes.wait_until or math.inf)
        try:
            event = self._events.get(timeout=None if wake_at == math.inf else max(wake_at - time.perf_counter(), 0))
        except queue.Empty:
            pass
        else:
            event()
        self.run_posted()
        self.scheduler.decodes.wait_until = None
        if time.perf_counter() >= self._step_deadline:
            self._recover(Fault(f"a step took longer than --step-timeout ({self.supervisor.step_timeout:g} s)"))
        if self._group and time.perf_counter() >= self.canary.due:
            self._start_canary()
        while self._canary_passed and (plan := self.scheduler.next_plan(self._step)):
            self._send(plan, self._complete)

    def run_posted(self) -> None:
        for _ in range(self._events.qsize()):
            self._events.get()()

    def _run_grammar(self, job: Callable[[], GrammarMasks]) -> Future[GrammarMasks]:
        future = self._grammar_threads.submit(job)
        future.add_done_callback(lambda _: self.post(lambda: None))
        return future

    def _send(self, plan: StepPlan, on_result: Callable[[StepOutput], None]) -> None:
        assert self._group is not None
        if not self._in_flight:
            self._step_deadline = time.perf_counter() + self.supervisor.step_timeout
        self._in_flight.append(on_result)
        self._step += 1
        self._group.send(plan)

    def _take(self, group: WorkerGroup, result: StepOutput) -> None:
        if group is not self._group:
            return
        if result.step != self._step - len(self._in_flight):
            self._recover(Fault(f"the workers answered step {result.step} out of turn", crash_score=0))
            return
        on_result = self._in_flight.popleft()
        self._step_deadline = time.perf_counter() + self.supervisor.step_timeout if self._in_flight else math.inf
        on_result(result)

    def _complete(self, result: StepOutput) -> None:
        before = self.scheduler.non_finite_spans
        self.scheduler.complete(result)
        if not (spans := self.scheduler.non_finite_spans - before):
            return
        if self._step_down(spans):
            self._recover(Fault("non-finite values kept coming", crash_score=0))
        elif self._deployment.settings.canary_interval:
            # If the workers are at fault, find out before the request spends its second try on them.
            self._canary_passed = False
            self._start_canary()

    def _step_down(self, spans: int) -> bool:
        """Count non-finite spans. Once they keep coming under graphs, ban graphs and say so."""
        frequent = self._policy.count_non_finite(spans)
        if not frequent or GRAPHS in self.supervisor.banned or not any(ready.graphs for ready in self.readies):
            return False
        log.warning("Non-finite values keep coming under graphs; running without graphs from now on")
        self.supervisor.banned = self.supervisor.banned | {GRAPHS: "non-finite values kept coming"}
        self._policy.allow_new_starts()
        return True

    def _start_canary(self) -> None:
        if not self.canary.running:
            self._advance_canary(self.canary.start())

    def _advance_canary(self, next_step: StepPlan | Verdict) -> None:
        if isinstance(next_step, StepPlan):
            plan = replace(next_step, step=self._step)
            self._send(plan, lambda result: self._advance_canary(self.canary.advance(result.outputs)))
        elif next_step.problem:
            if next_step.non_finite:
                self._step_down(1)
            self._recover(Fault(f"the canary failed: {next_step.problem}", crash_score=0))
        else:
            if self.unhealthy_reason and self.started:
                log.info("The workers are back; %d request(s) resume", len(self.scheduler.sequences))
            self._policy.allow_new_starts()
            self._canary_passed = self.started = True
            self.unhealthy_reason = None

    def _alarmed(self, group: WorkerGroup) -> None:
        if group is self._group:
            self.unhealthy_reason = "A worker has failed; restarting."
            fault = group.fault()
            if self.canary.running and any(rank.failure for rank in group.ranks):  # The weights' checksum fails so.
                self.canary.failures += 1
                fault = dataclasses.replace(fault, crash_score=0)
            self._recover(fault)

    def _recover(self, fault: Fault) -> None:
        self.unhealthy_reason = f"Restarting the workers: {fault.reason}"
        log.error("Restarting the workers: %s", fault)
        self._group, self._canary_passed, self._step_deadline = None, False, math.inf
        self._in_flight.clear()
        self.canary.cancel()
        explained = self.scheduler.restart(fault.crash_score)
        delay = self._policy.backoff(fault, self.scheduler.tokens_produced, explained)
        self.restarts += 1
        self._replace_workers(delay)

    def _replace_workers(self, delay: float) -> None:
        started: Future[WorkerGroup] = Future()

        def start_workers() -> None:
            try:
                started.set_result(self.supervisor.start_workers(delay))
            except Exception as error:
                started.set_exception(error)
            self.post(lambda: self._take_workers(started.result()))

        threading.Thread(target=start_workers, name="tandem-supervisor", daemon=True).start()

    def _take_workers(self, group: WorkerGroup) -> None:
        readies = [rank.ready for rank in group.ranks if rank.ready]
        if list(map(_arithmetic, readies)) != list(map(_arithmetic, self.readies)):
            self.canary.forget_baseline()  # Other kernels round differently.
        self._group, self.readies, self._step = group, readies, 0
        self._policy.workers_ready(self.scheduler.tokens_produced)
        group.alarm.add_done_callback(lambda _: self.post(partial(self._alarmed, group)))
        self._start_canary()


def _arithmetic(ready: Ready) -> tuple[object, ...]:
    return ready.kernels, ready.arithmetic, ready.graphs
