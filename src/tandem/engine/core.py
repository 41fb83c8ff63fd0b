"""One replica: feeds plans to its worker group, takes results, runs the canary and recovers from faults.

Everything here happens on the engine's thread. Whatever blocks is left to the supervisor's, which reports by `post`.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from tandem.contracts.components import GRAPHS
from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import DiskResult
from tandem.contracts.messages import Ready
from tandem.contracts.step import StepOutput, StepPlan
from tandem.engine.canary import Canary, CanaryResult
from tandem.engine.disk_cache.index import DiskIndex
from tandem.engine.disk_cache.tier import DiskTier
from tandem.engine.faults import Fault, ShortageError
from tandem.engine.restart_policy import RestartPolicy
from tandem.engine.status import ReplicaLog
from tandem.engine.supervisor import Supervisor
from tandem.engine.worker_group import WorkerGroup
from tandem.errors import TandemError
from tandem.scheduler.grammar import GrammarMasks
from tandem.scheduler.scheduler import Scheduler

T = TypeVar("T")


class EngineCore:
    def __init__(
        self, deployment: Deployment, replica: int, post: Callable[[Callable[[], None]], None], index: DiskIndex | None
    ) -> None:
        """`post` has the engine's thread run a function, and then call `advance`."""
        stages = deployment.pp_size
        caching = deployment.settings.enable_prefix_caching
        self.deployment = deployment
        self.scheduler = Scheduler(
            deployment.capacity, deployment.config.vocab_size, stages, caching, self._run_grammar
        )
        self.supervisor = Supervisor(
            deployment, replica, lambda group, result: post(partial(self._take, group, result))
        )
        self.unhealthy_reason: str | None = "The workers are starting."
        self.failure: str | None = None
        """Why this replica has been given up, with the workers' error output."""
        self.readies: list[Ready] = []
        self.started = False
        self.serving = False
        """It has workers, and they have passed the canary."""
        self.sleep_state: Future[None] | None = None
        """None while awake. Done once the workers have ended."""
        self.restarts = 0
        self.canary = Canary(deployment)
        self.log = ReplicaLog(deployment, replica)
        wake = partial(post, lambda: None)
        self.disk = DiskTier(index, deployment, self.supervisor.step_timeout, wake) if index else None
        self._post = post
        self._grammar_threads = ThreadPoolExecutor(deployment.capacity.max_num_seqs, "tandem-constraint")
        # One thread for good: none need be found when memory is short, and a start always follows the stop before it.
        self._supervisor_thread = ThreadPoolExecutor(1, "tandem-supervisor")
        self._group: WorkerGroup | None = None
        self._step = 0
        self._in_flight: deque[Callable[[StepOutput, float], None]] = deque()
        self._step_deadline = math.inf
        self._policy = RestartPolicy()
        self._canary_passed = False
        """No plan starts while this is false: the canary must pass first."""

    @property
    def load(self) -> int:
        return len(self.scheduler.queue.running) + len(self.scheduler.queue.waiting)

    @property
    def quiet(self) -> bool:
        """Nothing is under way that sleep would cut short."""
        return not self.starting and not self.load and not self._in_flight and not self.writing

    @property
    def writing(self) -> bool:
        """Conversations are still on their way to the disk cache, or the canary has yet to vouch for them."""
        vouches = self.deployment.settings.canary_interval and not self.load
        return bool(self.disk and self.serving and (self.disk.writing or (self.disk.unproved and vouches)))

    @property
    def starting(self) -> bool:
        return not (self.serving or self.sleep_state or self.failure)

    @property
    def has_workers(self) -> bool:
        """Or is about to have them again."""
        return not (self.failure or (self.sleep_state and self.sleep_state.done()))

    @property
    def deadline(self) -> float:
        """When `advance` must be called, if nothing is posted before."""
        disk = self.disk.deadline if self.disk and self._canary_passed else math.inf
        plan = self.scheduler.plan_deadline if self._group and self._canary_passed else math.inf
        masks = self.scheduler.masks_deadline if self._group else math.inf
        return min(self._step_deadline, self._canary_due, plan, masks, disk)

    def begin(self) -> None:
        self._replace_workers(0.0)

    def sleep(self) -> None:
        if self.serving:
            self._drop_workers()
            self.scheduler.restart(0)
            self.sleep_state = self._supervise(self.supervisor.stop_workers, lambda stopped: stopped.result())

    def wake(self) -> None:
        if self.sleep_state:
            self.sleep_state = None
            self._replace_workers(0.0, waking=True)

    def close(self, error: str = "") -> None:
        self.supervisor.close(error)
        self._supervisor_thread.shutdown(wait=False, cancel_futures=True)
        self._grammar_threads.shutdown(wait=False, cancel_futures=True)

    def advance(self) -> None:
        """Act on deadlines that have passed, and send whatever can be planned."""
        if time.perf_counter() >= self._step_deadline:
            self._recover(Fault(f"a step took longer than --step-timeout ({self.supervisor.step_timeout:g} s)"))
        if time.perf_counter() >= self._canary_due:
            # After an idle spell nothing vouches for the workers, so the first request waits for the verdict.
            self._canary_passed &= bool(self.scheduler.queue.running)
            self._start_canary()
        if self._group and (masks := self.scheduler.next_masks()):  # even during a canary, which waits behind that step
            self._group.send(masks)
        if not (self._group and self._canary_passed):
            return
        if self.disk:
            self.disk.check_deadlines()
        while plan := self.scheduler.next_plan(self._step):
            self._send(plan, partial(self._complete, plan))
        if self.disk:
            self.disk.advance(self._group.send)

    @property
    def _canary_due(self) -> float:
        """An idle replica runs it only for what it has written to the disk cache."""
        if self.load or self.canary.due == math.inf:
            return self.canary.due
        return 0.0 if self.disk and self.disk.unproved and not self.disk.writing else math.inf

    def _run_grammar(self, job: Callable[[], GrammarMasks]) -> Future[GrammarMasks]:
        future = self._grammar_threads.submit(job)
        future.add_done_callback(lambda _: self._post(lambda: None))
        return future

    def _supervise(self, work: Callable[[], T], then: Callable[[Future[T]], None]) -> Future[T]:
        future = self._supervisor_thread.submit(work)
        future.add_done_callback(lambda _: self._post(partial(then, future)))
        return future

    def _send(self, plan: StepPlan, on_result: Callable[[StepOutput, float], None]) -> None:
        assert self._group is not None
        if not self._in_flight:
            self._step_deadline = time.perf_counter() + self.supervisor.step_timeout
        self._in_flight.append(on_result)
        self._step += 1
        self._group.send(plan)

    def _take(self, group: WorkerGroup, result: StepOutput | DiskResult) -> None:
        if group is not self._group:
            return
        if isinstance(result, DiskResult):
            assert self.disk is not None
            self.disk.take(result)
            return
        if result.step != self._step - len(self._in_flight):
            self._recover(Fault(f"the workers answered step {result.step} out of turn", crash_score=0))
            return
        on_result = self._in_flight.popleft()
        now, began = time.perf_counter(), self._step_deadline - self.supervisor.step_timeout
        self._step_deadline = now + self.supervisor.step_timeout if self._in_flight else math.inf
        on_result(result, now - began)

    def _complete(self, plan: StepPlan, result: StepOutput, seconds: float) -> None:
        if self.disk:
            self.disk.time_prefill(plan.chunks, seconds)
        before = self.scheduler.non_finite_spans
        self.scheduler.complete(result)
        if not (spans := self.scheduler.non_finite_spans - before):
            return
        if self._step_down(spans):
            self._recover(Fault("non-finite values kept coming", crash_score=0, wrong_results=True))
        elif self.deployment.settings.canary_interval:
            # If the workers are at fault, find out before the request spends its second try on them.
            self._canary_passed = False
            self._start_canary()

    def _step_down(self, spans: int) -> bool:
        """Count non-finite spans. Once they keep coming under graphs, ban graphs and say so."""
        frequent = self._policy.count_non_finite(spans)
        if not frequent or GRAPHS in self.supervisor.disabled or not any(ready.graphs for ready in self.readies):
            return False
        self.log.warning("Non-finite values keep coming under graphs; running without graphs from now on")
        self.supervisor.disabled = self.supervisor.disabled | {GRAPHS: "non-finite values kept coming"}
        self._policy.allow_new_starts()
        return True

    def _start_canary(self) -> None:
        if not self.canary.running:
            self._advance_canary(self.canary.start())

    def _advance_canary(self, next_step: StepPlan | CanaryResult) -> None:
        if isinstance(next_step, StepPlan):
            plan = replace(next_step, step=self._step)
            self._send(plan, lambda result, _: self._advance_canary(self.canary.advance(result.outputs)))
        elif next_step.problem:
            if next_step.non_finite:
                self._step_down(1)
            self._recover(Fault(f"the canary failed: {next_step.problem}", crash_score=0, wrong_results=True))
        else:
            if self.started and not self.serving:
                self.log.info("The workers are back; %d request(s) resume", self.load)
            if self.disk:
                self.disk.unproved.clear()
            self._policy.allow_new_starts()
            self._canary_passed = self.started = self.serving = True
            self.unhealthy_reason = None

    def _alarmed(self, group: WorkerGroup) -> None:
        if group is self._group:
            self.unhealthy_reason = "A worker has failed; restarting."
            self._drop_workers()
            self._supervise(group.fault, lambda fault: self._recover(fault.result()))

    def _drop_workers(self) -> None:
        self._group, self._step_deadline = None, math.inf
        self._canary_passed = self.serving = False
        self._in_flight.clear()
        self.canary.cancel()

    def _recover(self, fault: Fault) -> None:
        self.unhealthy_reason = f"Restarting the workers: {fault.reason}"
        self.log.error("Restarting the workers: %s", fault)
        self._drop_workers()
        self.canary.failures += fault.weights_changed
        if self.disk and fault.wrong_results:
            self.disk.distrust()
        explained = self.scheduler.restart(fault.crash_score)
        try:
            delay = self._policy.backoff(fault, self.scheduler.tokens_produced, explained)
        except TandemError as error:
            self._give_up(error)
        else:
            self.restarts += 1
            self._replace_workers(delay)

    def _give_up(self, error: TandemError) -> None:
        self.failure = str(error)
        if self.deployment.settings.data_parallel_size > 1:
            self.log.error("Given up until the server is next started. %s", error)
        self.unhealthy_reason = self.failure.partition("\n")[0]
        self._supervisor_thread.submit(self.supervisor.close, self.failure)

    def _replace_workers(self, delay: float, waking: bool = False) -> None:
        start = partial(self.supervisor.start_workers, delay, patient=not waking)
        self._supervise(start, partial(self._take_workers, waking))

    def _take_workers(self, waking: bool, started: Future[WorkerGroup]) -> None:
        try:
            group = started.result()
        except TandemError as error:
            if waking and isinstance(error, ShortageError):
                self._sleep_on(error)
            else:
                self._give_up(error)
            return
        readies = [rank.ready for rank in group.ranks if rank.ready]
        if list(map(_arithmetic, readies)) != list(map(_arithmetic, self.readies)):
            self.canary.forget_baseline()  # Other kernels round differently.
        self._group, self.readies, self._step = group, readies, 0
        ranks = zip(self.deployment.placements, readies, strict=False)
        self.scheduler.set_step_times([ready.step_seconds for rank, ready in ranks if rank.shard.tp_rank == 0])
        self._policy.workers_ready(self.scheduler.tokens_produced)
        if self.disk:
            self.disk.attach(readies, self.scheduler.queue)
        group.alarm.add_done_callback(lambda _: self._post(partial(self._alarmed, group)))
        self._start_canary()

    def _sleep_on(self, error: ShortageError) -> None:
        """Another program has the cards, which is what sleep is for. The next request tries again."""
        self.log.error("Cannot wake: %s", error)
        reason = str(error).partition("\n")[0]
        for sequence in self.scheduler.sequences:
            self.scheduler.end(sequence, "abort", f"The server is asleep and cannot wake. {reason}")
        self.sleep_state = self._supervise(self.supervisor.stop_workers, lambda stopped: stopped.result())


def _arithmetic(ready: Ready) -> tuple[object, ...]:
    return ready.kernels, ready.arithmetic, ready.graphs
