"""The engine that the HTTP layer uses. Any thread may call it; the work happens on a thread of its own."""

import dataclasses
import logging
import queue
import threading
from concurrent.futures import Future
from typing import Any

from tandem.contracts.deployment import Deployment
from tandem.contracts.messages import Ready
from tandem.contracts.request import Request
from tandem.contracts.step import PAGE_TOKENS
from tandem.engine.core import EngineCore
from tandem.engine.generation import AsyncGeneration, deliver
from tandem.engine.interface import EngineStats, Generation
from tandem.engine.status import fixed_status, log_summary
from tandem.errors import RequestError, TandemError
from tandem.scheduler.sequence import Sequence

log = logging.getLogger("tandem")

_SHUTTING_DOWN = "The server is shutting down."


class AsyncEngine:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.failure: Future[str] = Future()
        """Set to the error output when the engine gives up for good."""
        self._core = EngineCore(deployment)
        self._thread = threading.Thread(target=self._run, name="tandem-engine", daemon=True)
        self._arrivals: queue.SimpleQueue[Sequence] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._open = 0
        """Requests submitted and not yet finished."""
        self._refusal: str | None = None
        self._closing = False
        self._announced = False
        self._stats = EngineStats(pages_total=deployment.capacity.pages - 1)
        self._described: tuple[list[Ready] | None, dict[str, Any]] = (None, {})

    @property
    def max_model_len(self) -> int:
        return self.deployment.capacity.max_model_len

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
        log_summary(self.deployment, self._core.readies)

    def drain(self, timeout: float | None) -> None:
        """Refuse new requests, and block until the others have finished or the time is up."""
        with self._changed:
            self._refusal = self._refusal or _SHUTTING_DOWN
            self._changed.wait_for(lambda: not self._open or self._closing, timeout)

    def close(self) -> None:
        """End the open requests with an error, and every worker. Harmless to repeat."""
        self._refuse_for_good(_SHUTTING_DOWN)
        self._core.post(lambda: None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def submit(self, request: Request) -> Generation:
        sequence = Sequence(request)
        self._check(sequence)
        generation = sequence.reader = AsyncGeneration(lambda: self._core.post(lambda: self._abort(sequence)))
        settings, capacity = self.deployment.settings, self.deployment.capacity
        with self._changed:
            if self._refusal:
                raise RequestError(self._refusal, status=503)
            if self._open >= settings.max_queued_requests + capacity.max_num_seqs:
                raise RequestError(
                    f"The queue is full ({settings.max_queued_requests} requests are waiting). "
                    "Try again shortly, or raise --max-queued-requests.",
                    status=429,
                )
            self._open += 1
            self._arrivals.put(sequence)
        self._core.post(self._take_arrivals)
        return generation

    def unhealthy_reason(self) -> str | None:
        return self._refusal or self._core.unhealthy_reason

    def stats(self) -> EngineStats:
        return self._stats

    def status(self) -> dict[str, Any]:
        core, stats = self._core, dataclasses.asdict(self._stats)
        if self._described[0] is not (readies := core.readies):
            self._described = (readies, fixed_status(self.deployment, readies))
        pools = ("running", "waiting", "slots_used", "pages_used", "pages_cached", "pages_total", "snapshots_cached")
        return self._described[1] | {
            "trouble": self.unhealthy_reason(),
            "restarts": core.restarts,
            "banned": core.supervisor.banned,
            "step_timeout": core.supervisor.step_timeout,
            "canary": {"runs": core.canary.runs, "failures": core.canary.failures},
            "pools": {name: stats[name] for name in pools},
        }

    def _check(self, sequence: Sequence) -> None:
        """The HTTP layer refuses all this in its own words; here it guards the workers from any other caller."""
        request, capacity, vocab_size = sequence.request, self.deployment.capacity, self.deployment.config.vocab_size
        longest = min(capacity.max_model_len, (capacity.pages - 1) * PAGE_TOKENS + 1)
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
            self._core.scheduler.add(self._arrivals.get())

    def _abort(self, sequence: Sequence) -> None:
        self._core.scheduler.end(sequence, "abort")

    def _refuse_for_good(self, reason: str) -> None:
        with self._changed:
            if not self._closing:
                self._refusal, self._closing = reason, True
            self._changed.notify_all()

    def _run(self) -> None:
        error_output = ""
        try:
            self._core.begin()
            while not self._closing:
                self._core.turn()
                self._publish()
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
            self._core.scheduler.abandon(farewell)
            self._publish()
        finally:
            self._core.close(error_output)
            if error_output:
                self.failure.set_result(error_output)
            self._refuse_for_good(farewell)

    def _publish(self) -> None:
        core, scheduler = self._core, self._core.scheduler
        run_queue, cache = scheduler.queue, scheduler.queue.cache
        # Before the updates, so that a client who has seen its answer end also sees its pages freed.
        self._stats = EngineStats(
            running=len(run_queue.running),
            waiting=len(run_queue.waiting),
            slots_used=run_queue.slots_used,
            pages_used=cache.total - cache.available,
            pages_cached=cache.cached,
            pages_total=cache.total,
            snapshots_cached=len(cache.snapshots.kept),
            preemptions=run_queue.preemptions,
            corrupted_requests=scheduler.corrupted_requests,
            restarts=core.restarts,
            canary_runs=core.canary.runs,
            canary_failures=core.canary.failures,
            acceptance_collapses=scheduler.decodes.depths.collapses,
            step_tokens=tuple(sorted(scheduler.step_tokens.items())),
        )
        updates = scheduler.take_updates()
        finished = sum(update.finish_reason is not None for _, update in updates)
        if finished or core.started != self._announced:
            with self._changed:
                self._open -= finished
                self._announced = core.started
                self._changed.notify_all()
        deliver(updates)
