"""Runs the step loop of one replica, and moves the replica through the states in `replica_state.py`.

The engine's thread calls `advance` after every event and at every deadline. `advance` asks the scheduler for plans and
sends them to the workers. Each output comes back as an event, and goes to the scheduler or to the canary.

After a fault, the core replaces all of the replica's workers, and the scheduler resumes each request from its tokens.
Starting and stopping workers blocks, so that work runs on the supervisor's thread and posts its result as an event.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from tandem.contracts.components import GRAPHS, POLLING_LINK
from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import DiskResult
from tandem.contracts.messages import Ready
from tandem.contracts.step import StepOutput, StepPlan
from tandem.engine.cache_advice import WARN_AT_TOKENS, recomputation_warning
from tandem.engine.canary import Canary, CanaryResult
from tandem.engine.disk_cache.index import DiskIndex
from tandem.engine.disk_cache.tier import DiskTier
from tandem.engine.fault_record import SaveFault
from tandem.engine.faults import Fault, ShortageError
from tandem.engine.replica_state import ReplicaState
from tandem.engine.restart_policy import RestartPolicy
from tandem.engine.status import ReplicaLog
from tandem.engine.step_channel import StepChannel
from tandem.engine.supervisor import Supervisor
from tandem.engine.worker_group import WorkerGroup
from tandem.errors import TandemError
from tandem.scheduler.grammar import GrammarMasks
from tandem.scheduler.scheduler import Scheduler

T = TypeVar("T")


class EngineCore:
    """One replica of the model: a scheduler, the workers that run its plans, and the canary that checks the workers.

    Only the engine's thread may call its methods. `post` is how other threads reach that thread: the engine runs the
    posted function, and then calls `advance`.
    """

    def __init__(
        self,
        deployment: Deployment,
        replica: int,
        post: Callable[[Callable[[], None]], None],
        index: DiskIndex | None,
        save_fault: SaveFault | None = None,
    ) -> None:
        stages = deployment.pp_size
        caching = deployment.settings.enable_prefix_caching
        self.deployment = deployment
        self.state = ReplicaState.STARTING
        self.error: str | None = "The workers are starting."
        """Why the replica is unhealthy, until the canary next passes. In FAILED, the workers' error output follows."""
        self.has_served = False
        """Whether the replica has ever reached SERVING."""
        self.restarts = 0
        self.ready_messages: list[Ready] = []
        """What each rank reported at the end of its latest start."""
        overlaps = deployment.tp_size > 1 and deployment.transports.overlap
        self.scheduler = Scheduler(
            deployment.capacity, deployment.config.vocab_size, stages, caching, self._run_grammar, overlaps
        )
        self.supervisor = Supervisor(
            deployment, replica, lambda group, result: post(partial(self._on_result, group, result)), save_fault
        )
        self.canary = Canary(deployment)
        self.disk: DiskTier | None = None
        if index:
            self.disk = DiskTier(index, deployment, self.supervisor.step_timeout, self._request_advance)
        self._log = ReplicaLog(deployment, replica)
        self._has_advised_on_cache = False
        self._post = post
        self._policy = RestartPolicy()
        self._channel: StepChannel | None = None
        """The way to the workers. It exists in CHECKING, SERVING and RECHECKING."""
        self._grammar_threads = ThreadPoolExecutor(deployment.capacity.max_num_seqs, "tandem-constraint")
        # A single, permanent thread keeps starts and stops in order, and still exists when memory is short.
        self._supervisor_thread = ThreadPoolExecutor(1, "tandem-supervisor")

    @property
    def load(self) -> int:
        """Return the number of requests that run or wait on this replica."""
        return len(self.scheduler.queue.running) + len(self.scheduler.queue.waiting)

    @property
    def idle(self) -> bool:
        """Return whether the replica has no work that sleep would interrupt."""
        if self._channel and self._channel.busy:
            return False
        return not (self.state.is_coming_up or self.load or self.writing_to_disk)

    @property
    def writing_to_disk(self) -> bool:
        """Return whether the disk cache has entries left to write, or entries for which the canary is about to run."""
        if not self.disk or not self.state.is_up:
            return False
        if self.disk.writing:
            return True
        return self.disk.has_unverified and not self.load

    @property
    def unhealthy_reason(self) -> str | None:
        """Return the first line of `error`. Any thread may read this."""
        error = self.error
        return error.partition("\n")[0] if error else None

    @property
    def deadline(self) -> float:
        """Return the time at which `advance` must be called, even if no event comes."""
        if not self._channel:
            return math.inf
        deadlines = [self._channel.deadline, self._canary_deadline, self.scheduler.masks_deadline]
        if self.state is ReplicaState.SERVING:
            deadlines.append(self.scheduler.plan_deadline)
            if self.disk:
                deadlines.append(self.disk.deadline)
        return min(deadlines)

    def begin(self) -> None:
        """Begin the first start of the workers."""
        self._start_workers(delay=0.0)

    def sleep(self) -> None:
        """Stop the workers of an idle replica, to free its cards."""
        if self.state is ReplicaState.SERVING:
            self._detach_workers()
            self.scheduler.restart(0)
            self._stop_workers()

    def wake(self) -> None:
        """Start the workers again, if the replica is asleep."""
        if self.state.is_asleep:
            self._enter(ReplicaState.WAKING)
            self._start_workers(delay=0.0)

    def reset_prefix_cache(self) -> None:
        """Drop all cached state of this replica, except the durable entries of the disk cache."""
        self.scheduler.queue.reset_cache()
        if self.disk:
            self.disk.reset()

    def close(self, error: str = "") -> None:
        """Stop the workers and the threads. Other nodes exit with `error`, if there is one."""
        self.supervisor.close(error)
        self._detach_workers()
        self._supervisor_thread.shutdown(wait=False, cancel_futures=True)
        self._grammar_threads.shutdown(wait=False, cancel_futures=True)

    def advance(self) -> None:
        """Act on the deadlines that have passed, and send every plan that the scheduler can make."""
        channel = self._channel
        if not channel:
            return
        if time.perf_counter() >= channel.deadline:
            self._recover(Fault(f"a step took longer than --step-timeout ({self.supervisor.step_timeout:g} s)"))
            return
        if time.perf_counter() >= self._canary_deadline:
            # Requests wait for the verdict. A step queued behind the canary could otherwise yield tokens while a
            # mismatch is being confirmed.
            self._enter(ReplicaState.RECHECKING)
            self._start_canary()
        # Masks are sent in every state, because the canary's steps are queued behind the step that needs the masks.
        if masks := self.scheduler.next_masks():
            channel.group.send(masks)
        if self.state is not ReplicaState.SERVING:
            return
        if self.disk:
            self.disk.check_timeouts()
        while plan := self.scheduler.next_plan(channel.next_step):
            channel.send(plan, partial(self._on_step_output, plan))
        if self.disk:
            self.disk.advance(channel.group.send)

    def _enter(self, state: ReplicaState) -> None:
        assert self.state.can_become(state), f"a replica cannot go from {self.state.name} to {state.name}"
        self.state = state

    def _request_advance(self) -> None:
        """Make the engine's thread call `advance`. Any thread may call this."""
        self._post(lambda: None)

    def _run_grammar(self, job: Callable[[], GrammarMasks]) -> Future[GrammarMasks]:
        future = self._grammar_threads.submit(job)
        future.add_done_callback(lambda _: self._request_advance())
        return future

    # Results from the workers

    def _on_result(self, group: WorkerGroup, result: StepOutput | DiskResult) -> None:
        if not self._channel or group is not self._channel.group:
            return  # These workers have been replaced.
        if isinstance(result, DiskResult):
            assert self.disk is not None
            self.disk.on_result(result)
        elif self._channel.expects(result):
            self._channel.receive(result)
        else:
            self._recover(Fault(f"the workers answered step {result.step} out of order", crash_score=0))

    def _on_step_output(self, plan: StepPlan, result: StepOutput, seconds: float) -> None:
        if self.disk:
            self.disk.read_policy.observe_prefill(plan.chunks, seconds)
        before = self.scheduler.non_finite_spans
        self.scheduler.complete(result)
        if spans := self.scheduler.non_finite_spans - before:
            self._on_non_finite(spans)
        if self.scheduler.recomputed_tokens >= WARN_AT_TOKENS and not self._has_advised_on_cache:
            self._has_advised_on_cache = True
            tokens = self.scheduler.recomputed_tokens, self.scheduler.active_conversation_tokens
            self._log.warning("%s", recomputation_warning(self.deployment, *tokens))

    def _on_non_finite(self, spans: int) -> None:
        if self._disable_graphs_if_frequent(spans):
            self._recover(Fault("the model produced NaN or infinity several times", crash_score=0))
        elif self.deployment.settings.canary_interval:
            # A request is recomputed only once. So check the workers before the request uses that attempt.
            self._enter(ReplicaState.RECHECKING)
            self._start_canary()

    def _disable_graphs_if_frequent(self, non_finite_spans: int) -> bool:
        """Count non-finite spans, and disable graphs if such spans are frequent. Returns True if it disabled them.

        The change takes effect at the next start of the workers.
        """
        frequent = self._policy.count_non_finite(non_finite_spans)
        graphs_on = GRAPHS not in self.supervisor.disabled and any(ready.graphs for ready in self.ready_messages)
        if not (frequent and graphs_on):
            return False
        self._log.warning(
            "The model produced NaN or infinity several times with graphs on. "
            "Graphs are now off, so decoding is slower."
        )
        self.supervisor.disabled = self.supervisor.disabled | {GRAPHS: "the model produced NaN or infinity"}
        self._policy.allow_new_starts()
        return True

    # The canary

    @property
    def _canary_deadline(self) -> float:
        """Return the time at which the canary must start.

        An idle replica runs it only to verify new disk cache entries.
        """
        if self.canary.running:
            return math.inf
        deadline = self.canary.due if self.load else math.inf
        if not self.disk:
            return deadline
        if self.disk.has_unverified and not (self.load or self.disk.writing):
            return 0.0
        return min(deadline, self.disk.canary_deadline)

    def _start_canary(self) -> None:
        if self.canary.running:
            return
        if self.disk:
            self.disk.on_canary_started()
        self._advance_canary(self.canary.start())

    def _advance_canary(self, next_step: StepPlan | CanaryResult) -> None:
        """Send the canary's next plan, or act on the canary's result."""
        if isinstance(next_step, StepPlan):
            assert self._channel is not None
            plan = replace(next_step, step=self._channel.next_step)
            self._channel.send(plan, lambda result, _: self._advance_canary(self.canary.advance(result.outputs)))
        elif next_step.problem:
            if next_step.non_finite:
                self._disable_graphs_if_frequent(1)
            self._recover(Fault(f"the canary failed: {next_step.problem}", crash_score=0))
        else:
            self._on_canary_passed(next_step.unconfirmed)

    def _on_canary_passed(self, unconfirmed: str | None) -> None:
        if self.state is ReplicaState.CHECKING and self.has_served:
            self._log.info("The workers are back; %d request(s) resume", self.load)
        if unconfirmed:
            self._log.warning("The canary differed once (%s) and then matched twice. The workers go on.", unconfirmed)
        if self.disk:
            self.disk.on_canary_passed(clean=not unconfirmed)
        self._policy.allow_new_starts()
        self._enter(ReplicaState.SERVING)
        self.has_served = True
        self.error = None

    # Starting and stopping the workers

    def _supervise(self, work: Callable[[], T], on_done: Callable[[Future[T]], None]) -> None:
        """Run blocking work on the supervisor's thread, and then `on_done` on the engine's thread."""
        future = self._supervisor_thread.submit(work)
        future.add_done_callback(lambda _: self._post(partial(on_done, future)))

    def _start_workers(self, delay: float) -> None:
        # Sleep exists to lend the cards to other programs, so a wake-up does not wait for their memory.
        wait_for_resources = self.state is not ReplicaState.WAKING
        self._supervise(partial(self.supervisor.start_workers, delay, wait_for_resources), self._on_workers_started)

    def _on_workers_started(self, started: Future[WorkerGroup]) -> None:
        try:
            group = started.result()
        except TandemError as error:
            if self.state is ReplicaState.WAKING and isinstance(error, ShortageError):
                self._return_to_sleep(error)
            else:
                self._fail(error)
            return
        ready_messages = [rank.ready for rank in group.ranks if rank.ready]
        if _rounding_factors(ready_messages) != _rounding_factors(self.ready_messages):
            self.canary.forget_baseline()
        self.ready_messages = ready_messages
        self._channel = StepChannel(group, self.supervisor.step_timeout)
        self._enter(ReplicaState.CHECKING)
        ranks = zip(self.deployment.placements, ready_messages, strict=False)
        self.scheduler.set_step_times([ready.step_times for rank, ready in ranks if rank.shard.tp_rank == 0])
        self._policy.workers_ready(self.scheduler.tokens_produced)
        if self.disk:
            self.disk.attach(ready_messages, self.scheduler)
        group.ended.add_done_callback(lambda _: self._post(partial(self._on_group_ended, group)))
        self._start_canary()

    def _detach_workers(self) -> None:
        """Forget the current workers and their steps in flight. Results that still arrive from them are ignored."""
        self._channel = None
        self.canary.cancel()
        if self.disk:
            self.disk.detach()

    def _stop_workers(self) -> None:
        self._enter(ReplicaState.STOPPING)
        self._supervise(self.supervisor.stop_workers, self._on_workers_stopped)

    def _on_workers_stopped(self, stopped: Future[None]) -> None:
        stopped.result()  # Raises what the supervisor raised.
        if self.state is ReplicaState.STOPPING:  # Otherwise a request has woken the replica already.
            self._enter(ReplicaState.SLEEPING)

    def _return_to_sleep(self, error: ShortageError) -> None:
        """Abort the waiting requests after a wake-up that lacked memory. The next request tries to wake again."""
        self._log.error("Cannot wake: %s", error)
        reason = str(error).partition("\n")[0]
        for sequence in self.scheduler.sequences:
            self.scheduler.end(sequence, "abort", f"The server is asleep and cannot wake. {reason}")
        self._stop_workers()

    # Faults

    def _on_group_ended(self, group: WorkerGroup) -> None:
        """Stop using workers of which one has failed, and recover once the cause is known."""
        if not self._channel or group is not self._channel.group:
            return  # The core has stopped these workers itself.
        self.error = "A worker has failed; restarting."
        self._detach_workers()
        self._enter(ReplicaState.STARTING)
        self._supervise(group.fault, lambda fault: self._recover(fault.result()))

    def _recover(self, fault: Fault) -> None:
        """Queue every request again and replace the workers, unless they have failed too often."""
        self.error = f"Restarting the workers: {fault.reason}"
        self._log.error("Restarting the workers: %s", fault)
        self.supervisor.note_fault(fault)
        self._detach_workers()
        self._enter(ReplicaState.STARTING)
        if fault.weights_changed:  # The canary ordered the checksum that found this.
            self.canary.failures += 1
        if fault.polling_timeout:
            self._disable_polling_if_unreliable()
        caused_by_request = self.scheduler.restart(fault.crash_score)
        try:
            delay = self._policy.backoff(fault, self.scheduler.tokens_produced, caused_by_request)
        except TandemError as error:
            self._fail(error)
            return
        self.restarts += 1
        self._start_workers(delay)

    def _disable_polling_if_unreliable(self) -> None:
        """Count a timeout of the polling link, and disable that link if it has never served or times out often.

        One timeout is no proof against a link that has served, because a frozen rank causes a timeout too.
        """
        if self._policy.count_polling_timeout() or not self.has_served:
            self._log.warning(
                "The shm-polling link is now off, because it timed out. Decoding is slower, and may lack graphs. "
                "To plan memory for another link's graphs, start the server with --link shm."
            )
            self.supervisor.disabled = self.supervisor.disabled | {POLLING_LINK: "it timed out with this model"}
            self._policy.allow_new_starts()

    def _fail(self, error: TandemError) -> None:
        self.error = str(error)
        self._enter(ReplicaState.FAILED)
        if self.deployment.settings.data_parallel_size > 1:  # With one replica, the server exits with the error.
            self._log.error(
                "This replica failed too often and is stopped. Restart the server to use it again. %s", error
            )
        self._supervisor_thread.submit(self.supervisor.close, self.error)


def _rounding_factors(ready_messages: list[Ready]) -> list[tuple[object, ...]]:
    """Return the choices that decide how the ranks round. Canary runs are comparable only while these are equal."""
    return [(ready.kernels, ready.arithmetic, ready.graphs) for ready in ready_messages]
