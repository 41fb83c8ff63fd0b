"""Sends a run to the client, streamed or whole, and ends the run when the client leaves."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tandem.api.active_request import ActiveRequest
from tandem.api.choice import Delta
from tandem.api.errors import error_response, json_response
from tandem.chat.memory_budget import Reservation
from tandem.errors import RequestError


class Writer(Protocol):
    """A dialect's replies. A stream uses the first four methods; a whole reply uses the last."""

    def write(self, delta: Delta) -> bytes: ...

    def heartbeat(self) -> bytes: ...

    def close(self) -> bytes: ...

    def fail(self, error: RequestError) -> bytes: ...

    def whole(self, answers: list[Delta]) -> dict[str, Any]:
        """From one delta for each choice, which holds all of it."""


def event(data: Any, name: str | None = None) -> bytes:
    """A server-sent event."""
    line = b"data: " + msgspec.json.encode(data) + b"\n\n"
    if not line.isascii():  # some clients split lines at these too
        for separator in "\x85\u2028\u2029":
            line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"event: " + name.encode() + b"\n" + line if name else line


def _is_bulky(deltas: list[Delta]) -> bool:
    """Log probabilities and echoed prompts can run to many megabytes, which would stall the event loop."""
    scores = sum(len(delta.logprobs) + delta.first * len(delta.choice.prompt_logprobs) for delta in deltas)
    return scores > 256 or sum(delta.first * delta.choice.prompt_tokens for delta in deltas) > 32_768


class Reply(Response):
    def __init__(
        self,
        active: ActiveRequest,
        writer: Writer,
        heartbeat_seconds: float | None,
        on_sent: Callable[[], None],
        reservation: Reservation,
    ) -> None:
        """`heartbeat_seconds` is None for a reply that is not streamed."""
        super().__init__()
        self._active = active
        self._writer = writer
        self._heartbeat_seconds = heartbeat_seconds
        self._on_sent = on_sent
        self._reservation = reservation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._heartbeat_seconds is None:
                await (await self._whole(scope["path"]))(scope, receive, send)
            else:
                await self._stream(send, self._heartbeat_seconds)
        finally:
            watcher.cancel()
            self._reservation.release()
            self._active.close()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._active.close()

    @property
    def _failure(self) -> RequestError | None:
        if self._active.error is None and not all(choice.finish_reason for choice in self._active.choices):
            return RequestError("The client closed the connection.", status=499)
        return self._active.error

    async def _whole(self, path: str) -> Response:
        answers = [Delta(choice, first=True) for choice in self._active.choices]
        while not self._active.over:
            for delta in await self._active.next_deltas():
                answers[delta.choice.index].absorb(delta)
        if failure := self._failure:
            return error_response(failure, path)
        self._on_sent()
        headers = {"x-request-id": self._active.id}
        if _is_bulky(answers):
            return await asyncio.to_thread(lambda: json_response(self._writer.whole(answers), headers=headers))
        return json_response(self._writer.whole(answers), headers=headers)

    async def _stream(self, send: Send, heartbeat_seconds: float) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"x-request-id", self._active.id.encode()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        clock = asyncio.get_running_loop().time
        due = clock() + heartbeat_seconds
        while not self._active.over:
            deltas = await self._active.next_deltas(due)
            events = map(self._writer.write, deltas)
            data = await asyncio.to_thread(b"".join, events) if _is_bulky(deltas) else b"".join(events)
            if not data and not self._active.over and (not deltas or clock() >= due):
                data = self._writer.heartbeat()
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
                self._on_sent()
                due = clock() + heartbeat_seconds
        failure = self._failure
        ending = self._writer.fail(failure) if failure else self._writer.close()
        await send({"type": "http.response.body", "body": ending})
