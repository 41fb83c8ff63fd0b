"""Reports the progress and timing of each request, for the log and for /status. It never holds a prompt's text."""

import logging
import time
from collections import deque
from dataclasses import dataclass

from tandem.api.active_request import ActiveRequest
from tandem.chat.message_starts import MessageStarts

log = logging.getLogger(__name__)

LISTED = 20
"""/status lists at most this many running requests, and this many recent ones."""
PREFILL_NOTICE_SECONDS = 5.0


@dataclass(frozen=True)
class CacheMiss:
    """The place where a prompt diverges from the prefix cache. It tells a user why a prefill was long."""

    token: int
    """The index of the first token that differs from the most similar prompt in the cache."""
    message: int | None = None
    messages: int | None = None
    role: str | None = None

    def __str__(self) -> str:
        where = f"the prompt diverges from the cache at token {self.token:,}"
        if self.message is None:
            return where
        if self.message == 0:
            return f"{where}, before the first message"
        return f"{where}, in message {self.message} of {self.messages} ({self.role})"


@dataclass(frozen=True)
class RequestFigures:
    """The counts, times and rates of one request at one moment. /status shows these fields by name."""

    id: str
    path: str
    state: str
    """`queued`, `prefill`, `decode`, or the finish reason."""
    seconds: float
    queue_seconds: float
    first_token_seconds: float | None
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    """The prompt tokens that prefill has computed so far."""
    generated_tokens: int
    prefill_rate: float | None
    decode_rate: float | None
    draft_tokens: int
    accepted_tokens: int
    cache_miss: CacheMiss | None

    def line(self) -> str:
        """Return the log line for a request that has ended."""
        parts = [
            f"{self.path} {self.id}: {self.prompt_tokens} prompt tokens ({self.cached_tokens} cached), "
            f"{self.generated_tokens} generated in {self.seconds:.2f} s, {self.state}",
            f"queued {self.queue_seconds:.2f} s",
        ]
        if self.first_token_seconds is not None:
            parts.append(f"first token {self.first_token_seconds:.2f} s")
        if self.prefill_rate:
            parts.append(f"prefill {self.prefill_rate:,.0f} tok/s")
        if self.decode_rate:
            parts.append(f"decode {self.decode_rate:.1f} tok/s")
        if self.draft_tokens:
            parts.append(f"{self.accepted_tokens} of {self.draft_tokens} drafts accepted")
        if self.cache_miss:
            parts.append(str(self.cache_miss))
        return "; ".join(parts)

    def prefill_line(self) -> str:
        """Return the log line that shows the progress of a long prefill."""
        done, rate = self.cached_tokens + self.computed_tokens, self.prefill_rate
        line = f"{self.path} {self.id}: prefill at {done:,} of {self.prompt_tokens:,} tokens"
        if rate:
            line += f", {rate:,.0f} tok/s, about {(self.prompt_tokens - done) / rate:.0f} s left"
        return f"{line}; {self.cache_miss}" if self.cache_miss else line


class RequestLog:
    """Tracks the open requests, and logs a line for each one when it ends."""

    def __init__(self, write_lines: bool) -> None:
        self._write_lines = write_lines
        self._open: dict[ActiveRequest, tuple[str, MessageStarts | None]] = {}
        self.recent: deque[RequestFigures] = deque(maxlen=LISTED)
        """The requests that ended last, newest first."""
        self._computed_by_closed = 0

    def opened(self, active: ActiveRequest, path: str, starts: MessageStarts | None) -> None:
        self._open[active] = (path, starts)

    def closed(self, active: ActiveRequest) -> None:
        figures = _figures(active, *self._open.pop(active), closed=True)
        self._computed_by_closed += figures.computed_tokens
        self.recent.appendleft(figures)
        if self._write_lines:
            log.info("%s", figures.line())

    def running(self, limit: int | None = LISTED) -> list[RequestFigures]:
        """Return the figures of the open requests, oldest first."""
        return [_figures(active, *about, closed=False) for active, about in list(self._open.items())[:limit]]

    def computed_tokens(self) -> int:
        """Return the prompt tokens computed since the server started, including prefills in progress."""
        return self._computed_by_closed + sum(figures.computed_tokens for figures in self.running(None))

    def log_long_prefills(self) -> None:
        if not self._write_lines:
            return
        for figures in self.running(None):
            if figures.state == "prefill" and figures.seconds - figures.queue_seconds >= PREFILL_NOTICE_SECONDS:
                log.info("%s", figures.prefill_line())


def _figures(active: ActiveRequest, path: str, starts: MessageStarts | None, closed: bool) -> RequestFigures:
    now, first = time.perf_counter(), active.choices[0]
    progress = first.choice_request.request.progress
    cached = computed = 0
    for choice in active.choices:
        if not choice.choice_request.first_of_prompt:
            continue
        if choice.first_token_at:
            hit, position = choice.cached_tokens, choice.prompt_tokens
        else:  # The choice has had no update yet, so ask the scheduler's record of its prefill.
            prefill = choice.choice_request.request.progress
            hit, position = prefill.cached_tokens, prefill.position
        cached += hit
        computed += max(position - hit, 0)
    scheduled_at = first.scheduled_at or progress.scheduled_at
    started = [choice for choice in active.choices if choice.first_token_at]
    first_token_at = min((choice.first_token_at for choice in started), default=0.0)
    prefill_seconds = (first_token_at or progress.updated_at) - scheduled_at
    decode_seconds = max((choice.last_token_at for choice in started), default=0.0) - first_token_at
    state: str
    if closed:
        state = "error" if active.error else first.finish_reason or "abort"
    elif started:
        state = "decode"
    elif scheduled_at:
        state = "prefill"
    else:
        state = "queued"
    miss = None
    if scheduled_at and progress.diverges_at is not None:
        miss = CacheMiss(progress.diverges_at)
        if starts:
            number, role = starts.locate(progress.diverges_at)
            miss = CacheMiss(progress.diverges_at, number, len(starts.roles), role)
    return RequestFigures(
        id=active.id[:8],
        path=path,
        state=state,
        seconds=now - active.arrived_at,
        queue_seconds=(scheduled_at or now) - active.arrived_at,
        first_token_seconds=first_token_at - active.arrived_at if started else None,
        prompt_tokens=active.prompt_tokens,
        cached_tokens=cached,
        computed_tokens=computed,
        generated_tokens=active.generated,
        prefill_rate=computed / prefill_seconds if computed and prefill_seconds > 0 else None,
        decode_rate=(active.generated - len(started)) / decode_seconds if decode_seconds > 0 else None,
        draft_tokens=sum(choice.drafted for choice in active.choices),
        accepted_tokens=sum(choice.accepted for choice in active.choices),
        cache_miss=miss,
    )
