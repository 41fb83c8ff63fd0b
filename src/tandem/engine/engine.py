"""Runs the replicas on one thread, behind the interface that the HTTP layer uses.

All scheduling happens on one thread, the engine's thread, so the schedulers need no locks. Other threads reach that
thread by putting a function in its queue of events. Each iteration of its loop runs the queued events, advances every
replica, and delivers the resulting updates to the requests' event loops.
"""

import contextlib
import dataclasses
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tandem.contracts.deployment import Deployment
from tandem.contracts.messages import Ready
from tandem.contracts.request import Request
from tandem.contracts.step import PAGE_TOKENS
from tandem.engine.core import EngineCore
from tandem.engine.disk_cache.index import DiskIndex
from tandem.engine.disk_cache.tier import disk_status
from tandem.engine.fault_record import SaveFault
from tandem.engine.generation import AsyncGeneration, deliver
from tandem.engine.interface import EngineStats, Generation
from tandem.engine.replica_state import ReplicaState
from tandem.engine.router import Router
from tandem.engine.sleep import Sleep
from tandem.engine.stats import collect_stats
from tandem.engine.status import fixed_status, log_summary, merge_status
from tandem.errors import RequestError, TandemError
from tandem.scheduler.sequence import Sequence

log = logging.getLogger("tandem")

_SHUTTING_DOWN = "The server is shutting down."
_MAX_WAIT_SECONDS = 3600
"""Longer waits are split, because the operating system limits the length of a timeout."""


class AsyncEngine:
    """Serves requests on one or more replicas, given one deployment for each. Any thread may call its methods.

    `engine.interface.Engine` documents the methods that the HTTP layer uses.
    """

    def __init__(self, *deployments: Deployment, save_fault: SaveFault | None = None) -> None:
        """Set up one replica for each deployment.

        `save_fault` receives a record of each fault. Without it, no records are made.
        """
        self.deployments = deployments
        self.failure: Future[str] = Future()
        """Receives the error output if the engine stops because of a failure."""
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._disk_index: DiskIndex | None = None
        if deployments[0].settings.disk_cache:
            file_thread = ThreadPoolExecutor(1, "tandem-disk")
            self._disk_index = DiskIndex(deployments[0].settings, self._events.put, file_thread)
        self._cores = [
            EngineCore(one, replica, self._events.put, self._disk_index, save_fault)
            for replica, one in enumerate(deployments)
        ]
        self._router = Router(self._cores)
        self._sleep = Sleep(self._cores, deployments[0].settings.idle_timeout)
        self._thread = threading.Thread(target=self._run, name="tandem-engine", daemon=True)
        self._arrivals: queue.SimpleQueue[Sequence] = queue.SimpleQueue()
        """Submitted requests that the engine's thread has not routed yet."""
        self._changed = threading.Condition()
        """Guards the six fields below, which callers' threads read and wait for."""
        self._open_requests = 0
        self._writing = False
        self._refusal: str | None = None
        """Why new requests are refused, once the engine drains or closes."""
        self._admits_continuations = True
        self._closing = False
        self._started = False
        self._stats = collect_stats(self._cores, sleeping=False)
        self._fixed_status_cache: tuple[list[list[Ready]], dict[str, Any]] = ([], {})
        """The costly part of `/status`, with the replicas' `Ready` messages from which it was built."""

    @property
    def max_model_len(self) -> int:
        return min(one.capacity.max_model_len for one in self.deployments)

    @property
    def max_requests(self) -> int:
        slots = sum(one.capacity.max_num_seqs for one in self.deployments)
        return slots + self.deployments[0].settings.max_queued_requests

    def launch(self) -> None:
        """Begin to start the workers, and return at once. The caller can do other work before it calls `start`."""
        with self._changed:
            if not self._closing and self._thread.ident is None:
                self._thread.start()

    def start(self) -> None:
        """Start the workers, and block until every replica has passed its first canary. Raises TandemError."""
        self.launch()
        with self._changed:
            while not (self._started or self._closing):
                self._changed.wait(0.5)  # Windows delivers no Ctrl-C during an endless wait.
        if self._closing:
            self.close()
            raise TandemError(self.failure.result() if self.failure.done() else _SHUTTING_DOWN)
        for replica, core in enumerate(self._cores):
            log_summary(core.deployment, replica, core.ready_messages)

    def drain(self, timeout: float | None) -> None:
        """Refuse new requests, and block until the open ones have finished and been written to the disk cache.

        A request that continues an answer is still admitted. Returns after `timeout` seconds in any case.
        """
        with self._changed:
            self._refusal = self._refusal or _SHUTTING_DOWN
            self._changed.wait_for(lambda: not (self._open_requests or self._writing) or self._closing, timeout)

    def close(self) -> None:
        """End the open requests with an error, and stop every worker. Calling this again does nothing."""
        self._begin_closing(_SHUTTING_DOWN)
        self._events.put(lambda: None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def submit(self, request: Request) -> Generation:
        sequence = Sequence(request)
        self._validate(sequence)
        generation = sequence.reader = AsyncGeneration(
            lambda: self._events.put(lambda: self._router.end(sequence, "abort"))
        )
        settings = self.deployments[0].settings
        with self._changed:
            if self._refusal and not (request.continued_tokens and self._admits_continuations):
                raise RequestError(self._refusal, status=503)
            if self._open_requests >= self.max_requests:
                raise RequestError(
                    f"The queue is full ({settings.max_queued_requests} requests are waiting). "
                    "Try again shortly, or raise --max-queued-requests.",
                    status=429,
                )
            self._open_requests += 1
            self._arrivals.put(sequence)
        self._events.put(self._take_arrivals)
        return generation

    def sleep(self) -> Future[None]:
        return self._call(self._sleep.ask_to_sleep)

    def wake_up(self) -> Future[None]:
        return self._call(self._sleep.ask_to_wake)

    def reset_prefix_cache(self) -> Future[None]:
        return self._call(self._reset_prefix_cache)

    def unhealthy_reason(self) -> str | None:
        """Return why the engine cannot answer, or None while at least one replica is healthy."""
        if self._refusal:
            return self._refusal
        reasons = [core.unhealthy_reason for core in self._cores]
        return reasons[0] if all(reasons) else None

    def stats(self) -> EngineStats:
        return self._stats

    def status(self) -> dict[str, Any]:
        cores = self._cores
        stats = dataclasses.asdict(self._stats)
        fixed = self._fixed_status()
        pools = ("running", "waiting", "slots_used", "pages_used", "pages_cached", "pages_total", "snapshots_cached")
        return fixed | {
            "ranks": [rank for rank in fixed["ranks"] if cores[rank["replica"]].state.uses_cards],
            "replicas": [_replica_status(core) for core in cores],
            "trouble": self.unhealthy_reason(),
            "sleeping": stats["sleeping"],
            "restarts": sum(core.restarts for core in cores),
            "banned": {str(part): why for core in cores for part, why in core.supervisor.disabled.items()},
            "step_timeout": cores[0].supervisor.step_timeout,
            "canary": {
                "runs": sum(core.canary.runs for core in cores),
                "failures": sum(core.canary.failures for core in cores),
                "due": any(time.perf_counter() >= core.canary.due for core in cores),
            },
            "disk_cache": disk_status([core.disk for core in cores if core.disk], self._writing),
            "pools": {name: stats[name] for name in pools},
        }

    def _fixed_status(self) -> dict[str, Any]:
        """Return the part of the status that changes only when workers restart."""
        built_from, status = self._fixed_status_cache
        ready_messages = [core.ready_messages for core in self._cores]
        if ready_messages != built_from:
            status = merge_status(list(map(fixed_status, self.deployments, ready_messages)))
            self._fixed_status_cache = (ready_messages, status)
        return status

    def _call(self, ask: Callable[[Future[None]], None]) -> Future[None]:
        """Pass a new future to `ask` on the engine's thread, and return that future."""
        call: Future[None] = Future()
        with self._changed:
            if self._refusal:
                raise RequestError(self._refusal, status=503)
            self._events.put(lambda: ask(call))
        return call

    def _reset_prefix_cache(self, call: Future[None]) -> None:
        for core in self._cores:
            core.reset_prefix_cache()
        if self._disk_index is None:
            call.set_result(None)
            return

        def answer(deleted: Future[None]) -> None:
            if error := deleted.exception():
                call.set_exception(RequestError(f"The disk cache could not be deleted: {error}", status=500))
            else:
                call.set_result(None)

        self._disk_index.clear().add_done_callback(answer)

    def _validate(self, sequence: Sequence) -> None:
        """Raise RequestError for a request that the workers cannot run.

        The HTTP layer has the same checks with better messages. These protect the workers from any other caller.
        """
        request, vocab_size = sequence.request, self.deployments[0].config.vocab_size
        longest = min(self.max_model_len, *((one.capacity.pages - 1) * PAGE_TOKENS + 1 for one in self.deployments))
        if not sequence.tokens or request.max_tokens < 1 or sequence.max_len > longest:
            raise RequestError(
                f"A request needs a prompt and max_tokens of at least 1, within {longest} tokens in all."
            )
        if min(sequence.tokens) < 0 or max(sequence.tokens) >= vocab_size:
            raise RequestError(f"Token ids must be from 0 to {vocab_size - 1}.", param="prompt")
        if any(image.stop >= sequence.prompt_length for image in request.images):
            raise RequestError("A prompt cannot end with an image.", param="prompt")

    def _take_arrivals(self) -> None:
        while not self._arrivals.empty():
            self._router.add(self._arrivals.get())

    def _begin_closing(self, reason: str) -> None:
        with self._changed:
            if not self._closing:
                self._refusal, self._closing = reason, True
                self._admits_continuations = False
            self._changed.notify_all()

    def _run(self) -> None:
        """Run the loop of the engine's thread until the engine closes or fails."""
        error_output = ""
        try:
            for core in self._cores:
                core.begin()
            while not self._closing:
                self._run_once()
        except TandemError as error:
            error_output = str(error)
        except Exception as error:
            log.exception("The engine stopped because of a bug")
            error_output = f"The engine stopped because of a bug: {error!r}"
        self._shut_down(error_output)

    def _shut_down(self, error_output: str) -> None:
        """Fail the open requests and stop the workers. `error_output` is empty after a normal stop."""
        reason = error_output.partition("\n")[0] or _SHUTTING_DOWN
        with self._changed:
            self._refusal = reason
            self._admits_continuations = False
        try:
            self._take_arrivals()
            for core in self._cores:
                core.scheduler.abandon(reason)
            self._publish()
        finally:
            self._sleep.close(reason)
            for core in self._cores:
                core.close(error_output)
            if error_output:
                self.failure.set_result(error_output)
            self._begin_closing(reason)

    def _run_once(self) -> None:
        """Wait for events or a deadline, and then advance every replica.

        Raises TandemError if every replica has failed, or if any replica fails before the server has started.
        """
        cores = self._cores
        deadline = min(self._sleep.deadline, *(core.deadline for core in cores))
        for event in self._wait_for_events(deadline):
            event()
        for core in cores:
            core.advance()
        failures = [core.error for core in cores if core.state is ReplicaState.FAILED]
        if len(failures) == len(cores) or (failures and not self._started):
            raise TandemError(failures[0])
        # A request that moves is planned in the next iteration, after its old replica's updates have been delivered.
        moved = self._router.rebalance()
        self._sleep.advance()
        self._publish()
        if self._sleep.answer_calls(self._stats.sleeping) or moved:
            self._events.put(lambda: None)

    def _wait_for_events(self, deadline: float) -> list[Callable[[], None]]:
        """Block until there is an event or the deadline passes, and return all events that are queued by then."""
        timeout = None
        if deadline != math.inf:
            timeout = min(max(deadline - time.perf_counter(), 0), _MAX_WAIT_SECONDS)
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=timeout))
        return events + [self._events.get() for _ in range(self._events.qsize())]

    def _publish(self) -> None:
        """Publish the stats and the progress that other threads wait for, and deliver the requests' updates."""
        # The stats come first, so that a client that has seen its answer end also sees its pages freed.
        self._stats = collect_stats(self._cores, self._sleep.asleep)
        updates = [update for core in self._cores for update in core.scheduler.take_updates()]
        finished = sum(1 for _, update in updates if update.finish_reason)
        started = all(core.has_served for core in self._cores)
        writing = any(core.writing_to_disk for core in self._cores)
        if finished or (started, writing) != (self._started, self._writing):
            with self._changed:
                self._open_requests -= finished
                self._started, self._writing = started, writing
                self._changed.notify_all()
        deliver(updates)


def _replica_status(core: EngineCore) -> dict[str, Any]:
    run_queue = core.scheduler.queue
    return {
        "trouble": core.unhealthy_reason,
        "state": core.state.value,
        "restarts": core.restarts,
        "running": len(run_queue.running),
        "waiting": len(run_queue.waiting),
        "generated_tokens": core.scheduler.tokens_produced,
        "kv_cache_tokens": run_queue.cache.total * PAGE_TOKENS,
    }
