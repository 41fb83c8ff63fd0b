"""Sends an answer to the client, streamed or whole, and cancels the request when the client disconnects."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tandem.api.active_request import ActiveRequest
from tandem.api.choice import Delta
from tandem.api.errors import error_response, json_response
from tandem.chat.memory_budget import Charge
from tandem.errors import RequestError


class Writer(Protocol):
    """Writes one reply in one API format. A stream uses the first four methods, and a whole reply uses the last."""

    def write(self, delta: Delta) -> bytes:
        """Return the events for a choice's new output. The result may be empty."""

    def heartbeat(self) -> bytes:
        """Return an event that keeps the connection alive while there is no output."""

    def close(self) -> bytes:
        """Return the events that end a successful stream."""

    def fail(self, error: RequestError) -> bytes:
        """Return the events that end a failed stream."""

    def whole(self, answers: list[Delta]) -> dict[str, Any] | list[dict[str, Any]]:
        """Return the body of a reply that is not streamed.

        `answers` has one delta for each choice, with all its output.
        """


def event(data: Any, name: str | None = None) -> bytes:
    """Encode one server-sent event."""
    line = b"data: " + msgspec.json.encode(data) + b"\n\n"
    if not line.isascii():  # Some clients also split lines at these Unicode separators.
        for separator in "\x85\u2028\u2029":
            line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"event: " + name.encode() + b"\n" + line if name else line


def _is_large(deltas: list[Delta]) -> bool:
    """Tell whether the deltas must be written on a thread.

    Log probabilities and echoed prompts can take many megabytes, and encoding them would stall the event loop.
    """
    scores = prompt_tokens = 0
    for delta in deltas:
        scores += len(delta.logprobs)
        if delta.first:
            scores += len(delta.choice.prompt_logprobs)
            prompt_tokens += delta.choice.prompt_tokens
    return scores > 256 or prompt_tokens > 32_768


class ChargedResponse(Response):
    """A whole response whose request keeps its memory until the client has taken the response."""

    def __init__(self, response: Response, charge: Charge) -> None:
        super().__init__()
        self._response = response
        self._charge = charge

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._response(scope, receive, send)
        finally:
            self._charge.release()


class Reply(Response):
    """The HTTP response for a running request. When it ends, for any reason, it frees the request and its memory."""

    def __init__(
        self,
        active: ActiveRequest,
        writer: Writer,
        heartbeat_seconds: float | None,
        on_sent: Callable[[], None],
    ) -> None:
        """Create a streamed reply, or a whole reply if `heartbeat_seconds` is None."""
        super().__init__()
        self._active = active
        self._writer = writer
        self._heartbeat_seconds = heartbeat_seconds
        self._on_sent = on_sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._close_on_disconnect(receive))
        try:
            if self._heartbeat_seconds is None:
                await (await self._whole(scope["path"]))(scope, receive, send)
            else:
                await self._stream(send, self._heartbeat_seconds)
        finally:
            watcher.cancel()
            self._active.memory.release()
            self._active.close()

    async def _close_on_disconnect(self, receive: Receive) -> None:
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
        while not self._active.done:
            for delta in await self._active.next_deltas():
                answers[delta.choice.index].absorb(delta)
        if failure := self._failure:
            return error_response(failure, path)
        self._on_sent()
        headers = {"x-request-id": self._active.id}
        if _is_large(answers):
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
        while not self._active.done:
            deltas = await self._active.next_deltas(due)
            events = map(self._writer.write, deltas)
            data = await asyncio.to_thread(b"".join, events) if _is_large(deltas) else b"".join(events)
            if not data and not self._active.done and (not deltas or clock() >= due):
                data = self._writer.heartbeat()
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
                self._on_sent()
                due = clock() + heartbeat_seconds
            self._active.memory.sent(sum(len(delta.tokens) for delta in deltas))
        failure = self._failure
        ending = self._writer.fail(failure) if failure else self._writer.close()
        await send({"type": "http.response.body", "body": ending})
