"""The engine that the HTTP layer uses. Any thread may call it; the work happens on a thread of its own."""

import contextlib
import dataclasses
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tandem.contracts.deployment import Deployment
from tandem.contracts.messages import Ready
from tandem.contracts.request import Request
from tandem.contracts.step import PAGE_TOKENS
from tandem.engine.core import EngineCore
from tandem.engine.disk_cache.index import open_index
from tandem.engine.disk_cache.tier import disk_status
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


class AsyncEngine:
    def __init__(self, *deployments: Deployment) -> None:
        """One deployment for each replica."""
        self.deployments = deployments
        self.failure: Future[str] = Future()
        """Set to the error output when the engine gives up for good."""
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        index = open_index(deployments[0].settings)
        self._cores = [EngineCore(one, replica, self._events.put, index) for replica, one in enumerate(deployments)]
        self._router = Router(self._cores)
        self._sleep = Sleep(self._cores, deployments[0].settings.idle_timeout)
        self._thread = threading.Thread(target=self._run, name="tandem-engine", daemon=True)
        self._arrivals: queue.SimpleQueue[Sequence] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._open = 0
        """Requests submitted and not yet finished."""
        self._writing = False
        self._refusal: str | None = None
        self._closing = False
        self._announced = False
        self._stats = collect_stats(self._cores, sleeping=False)
        self._described: tuple[list[list[Ready]], dict[str, Any]] = ([], {})

    @property
    def max_model_len(self) -> int:
        return min(one.capacity.max_model_len for one in self.deployments)

    @property
    def max_requests(self) -> int:
        slots = sum(one.capacity.max_num_seqs for one in self.deployments)
        return slots + self.deployments[0].settings.max_queued_requests

    def start(self) -> None:
        """Block until every rank is ready and the canary is recorded. Raises TandemError."""
        with self._changed:
            if not self._closing:
                self._thread.start()
            while not (self._announced or self._closing):
                self._changed.wait(0.5)  # Windows delivers no Ctrl-C during an endless wait.
        if self._closing:
            self.close()
            raise TandemError(self.failure.result() if self.failure.done() else _SHUTTING_DOWN)
        for replica, core in enumerate(self._cores):
            log_summary(core.deployment, replica, core.ready_messages)

    def drain(self, timeout: float | None) -> None:
        """Refuse new requests, and block until the others have finished and reached the disk cache, or time is up."""
        with self._changed:
            self._refusal = self._refusal or _SHUTTING_DOWN
            self._changed.wait_for(lambda: not (self._open or self._writing) or self._closing, timeout)

    def close(self) -> None:
        """End the open requests with an error, and every worker. Harmless to repeat."""
        self._refuse_for_good(_SHUTTING_DOWN)
        self._events.put(lambda: None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def submit(self, request: Request) -> Generation:
        sequence = Sequence(request)
        self._check(sequence)
        generation = sequence.reader = AsyncGeneration(
            lambda: self._events.put(lambda: self._router.end(sequence, "abort"))
        )
        settings = self.deployments[0].settings
        with self._changed:
            if self._refusal:
                raise RequestError(self._refusal, status=503)
            if self._open >= self.max_requests:
                raise RequestError(
                    f"The queue is full ({settings.max_queued_requests} requests are waiting). "
                    "Try again shortly, or raise --max-queued-requests.",
                    status=429,
                )
            self._open += 1
            self._arrivals.put(sequence)
        self._events.put(self._take_arrivals)
        return generation

    def sleep(self) -> Future[None]:
        return self._call(self._sleep.ask_to_sleep)

    def wake_up(self) -> Future[None]:
        return self._call(self._sleep.ask_to_wake)

    def unhealthy_reason(self) -> str | None:
        reasons = [core.unhealthy_reason for core in self._cores]
        return self._refusal or (reasons[0] if all(reasons) else None)

    def stats(self) -> EngineStats:
        return self._stats

    def status(self) -> dict[str, Any]:
        cores, stats = self._cores, dataclasses.asdict(self._stats)
        if self._described[0] != (readies := [core.ready_messages for core in cores]):
            self._described = (readies, merge_status(list(map(fixed_status, self.deployments, readies))))
        fixed = self._described[1]
        pools = ("running", "waiting", "slots_used", "pages_used", "pages_cached", "pages_total", "snapshots_cached")
        return fixed | {
            "ranks": [rank for rank in fixed["ranks"] if cores[rank["replica"]].state.uses_cards],
            "replicas": [_replica_status(core) for core in cores],
            "trouble": self.unhealthy_reason(),
            "sleeping": stats["sleeping"],
            "restarts": sum(core.restarts for core in cores),
            "disabled": {str(part): why for core in cores for part, why in core.supervisor.disabled.items()},
            "step_timeout": cores[0].supervisor.step_timeout,
            "canary": {
                "runs": sum(core.canary.runs for core in cores),
                "failures": sum(core.canary.failures for core in cores),
                "due": any(time.perf_counter() >= core.canary.due for core in cores),
            },
            "disk_cache": disk_status([core.disk for core in cores if core.disk], self._writing),
            "pools": {name: stats[name] for name in pools},
        }

    def _call(self, ask: Callable[[Future[None]], None]) -> Future[None]:
        call: Future[None] = Future()
        with self._changed:
            if self._refusal:
                raise RequestError(self._refusal, status=503)
            self._events.put(lambda: ask(call))
        return call

    def _check(self, sequence: Sequence) -> None:
        """The HTTP layer refuses all this in its own words; here it guards the workers from any other caller."""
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

    def _refuse_for_good(self, reason: str) -> None:
        with self._changed:
            if not self._closing:
                self._refusal, self._closing = reason, True
            self._changed.notify_all()

    def _run(self) -> None:
        error_output = ""
        try:
            for core in self._cores:
                core.begin()
            while not self._closing:
                self._turn()
        except TandemError as error:
            error_output = str(error)
        except Exception as error:
            log.exception("The engine has met a bug")
            error_output = f"The engine has met a bug: {error!r}"
        farewell = error_output.partition("\n")[0] or _SHUTTING_DOWN
        with self._changed:
            self._refusal = farewell
        try:
            self._take_arrivals()
            for core in self._cores:
                core.scheduler.abandon(farewell)
            self._publish()
        finally:
            self._sleep.close(farewell)
            for core in self._cores:
                core.close(error_output)
            if error_output:
                self.failure.set_result(error_output)
            self._refuse_for_good(farewell)

    def _turn(self) -> None:
        """Sleep until an event comes or a deadline falls due, and deal with it. Raises TandemError to give up."""
        cores = self._cores
        wait = min(self._sleep.deadline, *(core.deadline for core in cores)) - time.perf_counter()
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=None if wait == math.inf else min(max(wait, 0), 3600)))
        for event in events + [self._events.get() for _ in range(self._events.qsize())]:
            event()
        for core in cores:
            core.advance()
        failures = [core.error for core in cores if core.state is ReplicaState.FAILED]
        if len(failures) == len(cores) or (failures and not self._announced):
            raise TandemError(failures[0])
        # A request that moves is planned in the next turn, once the updates that it left behind have gone out.
        moved = self._router.rebalance()
        self._sleep.advance()
        self._publish()
        if self._sleep.answer_calls(self._stats.sleeping) or moved:
            self._events.put(lambda: None)

    def _publish(self) -> None:
        # Before the updates, so that a client who has seen its answer end also sees its pages freed.
        self._stats = collect_stats(self._cores, self._sleep.asleep)
        updates = [update for core in self._cores for update in core.scheduler.take_updates()]
        finished = sum(update.finish_reason is not None for _, update in updates)
        started = all(core.has_served for core in self._cores)
        writing = any(core.writing_to_disk for core in self._cores)
        if finished or (started, writing) != (self._announced, self._writing):
            with self._changed:
                self._open -= finished
                self._announced, self._writing = started, writing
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
