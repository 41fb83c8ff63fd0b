"""Runs uvicorn behind our own accept loop, so that no client can close the port or use up the open files.

asyncio's accept loop has no limit, and on Windows it closes the listener at the first error (python/cpython#93821).
uvicorn's `limit_concurrency` does not help: it counts idle connections, and never closes one that has sent nothing.

So `BoundedServer` accepts the connections and limits their number. uvicorn still does all of the HTTP. We see each
connection only through two standard interfaces: asyncio's `Protocol` below uvicorn, and ASGI above it.
"""

import asyncio
import contextlib
import json
import logging
import math
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 16384
RESERVED_FILES = 256
"""Open files that clients cannot take. They are needed to restart workers, fetch images and refuse clients."""
REQUEST_SECONDS = 30.0
"""A new connection is closed if it has not sent a whole request head in this time."""
UNREAD_SECONDS = 120.0
"""A connection is closed if its client has taken nothing of a waiting reply in this time."""
_WRITE_BYTES = 256 << 10
_GRACE_SECONDS = 1.0
"""A full server gives a client this long to send its request, or to read its refusal."""
_REFUSALS_AT_ONCE = 16
_WARNING_SECONDS = 60.0
_STATE_KEY = "tandem.connection"
"""The key of a request's `_Connection` in the `state` of its ASGI scope."""


def connection_limit(files_each: int = 1) -> int:
    """Return how many connections this process can hold, if each one takes `files_each` open files."""
    if sys.platform == "win32":  # Sockets are not files there.
        return MAX_CONNECTIONS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(max(files - RESERVED_FILES, files // 2) // files_each, MAX_CONNECTIONS)


class BoundedServer(uvicorn.Server):
    """A uvicorn server for one listening socket, with a limit on its connections.

    When the server is full, it closes the connection that has been idle longest. If none is idle, the new client gets a
    503. The application is responsible for timing out a request body that stalls.
    """

    files_per_connection = 1

    def __init__(self, config: uvicorn.Config) -> None:
        config.app = _reporting_requests(cast(ASGIApp, config.app))
        config.http = "h11"  # This parser limits the size of a request head.
        super().__init__(config)
        self._open: set[_Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._refusals = asyncio.Semaphore(_REFUSALS_AT_ONCE)
        self._warned_at = -math.inf

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command that runs the server handles signals itself.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets is not None
        await super().startup([])
        asyncio.get_running_loop().set_exception_handler(_log_unless_accept)
        self._spawn(self._accept(sockets[0]))
        self._spawn(self._close_idle())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await super().shutdown(sockets)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                if not _client_left(error):
                    self._warn(f"Cannot accept connections, and will keep trying: {error}")
                    await asyncio.sleep(0.1)
                continue
            # asyncio turns Nagle's delay off only on a socket that names its protocol.
            client = _ClientSocket(accepted.family, accepted.type, socket.IPPROTO_TCP, accepted.detach())
            limit = connection_limit(self.files_per_connection)
            if await self._make_room(limit):
                connection = _Connection(self._open, self._http_protocol)
                connection.opening = self._spawn(self._connect(connection, client))
                connection.opening.add_done_callback(connection.forget_unless_made)
            else:
                reason = f"All {limit} connections are in use. Try again shortly, or raise the server's `ulimit -n`."
                self._warn(reason)
                await self._refusals.acquire()
                self._spawn(self._refuse(client, reason)).add_done_callback(lambda _: self._refusals.release())

    def _http_protocol(self, connection: "_Connection") -> asyncio.Protocol:
        """Create uvicorn's protocol for a connection, in the way that uvicorn's own accept loop does."""
        create: Callable[..., asyncio.Protocol] = self.config.http_protocol_class
        state = self.lifespan.state | {_STATE_KEY: connection}
        return create(config=self.config, server_state=self.server_state, app_state=state)

    async def _make_room(self, limit: int) -> bool:
        """Close idle connections until fewer than `limit` are open. Returns False if that is not possible."""
        arrived = time.perf_counter()
        while len(self._open) >= limit:
            oldest = self._longest_idle()
            if oldest is None or oldest.idle_since > arrived:
                return False
            if time.perf_counter() - oldest.idle_since < _GRACE_SECONDS:
                await asyncio.sleep(0.02)
            else:
                oldest.drop()
                await asyncio.sleep(0)  # Its socket closes in the loop's next turn.
        return True

    def _longest_idle(self) -> "_Connection | None":
        return min((each for each in self._open if each.idle), key=lambda each: each.idle_since, default=None)

    async def _connect(self, protocol: asyncio.Protocol, client: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, client, ssl=self.config.ssl)
        except OSError:  # A failed TLS handshake, or a reset.
            client.close()

    async def _refuse(self, client: socket.socket, reason: str) -> None:
        refusal = _Refusal(_overloaded_response(reason))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_SECONDS):
                    await self._connect(refusal, client)
                    if refusal.transport:
                        await refusal.closed.wait()
        finally:
            if refusal.transport:
                refusal.transport.abort()

    async def _close_idle(self) -> None:
        """Close connections that have sent no request, or read nothing, for too long. Runs until the server stops."""
        while True:
            await asyncio.sleep(REQUEST_SECONDS / 10)
            for connection in list(self._open):
                timeout = REQUEST_SECONDS
                if connection.used:  # uvicorn's keep-alive timer stops at the first byte of the next request head.
                    timeout += self.config.timeout_keep_alive
                if connection.idle and time.perf_counter() - connection.idle_since > timeout:
                    connection.drop()
                elif connection.unread_seconds > UNREAD_SECONDS:
                    self._warn(f"Closed a connection whose client had read nothing for {UNREAD_SECONDS:g} s")
                    connection.drop()

    def _warn(self, text: str) -> None:
        if time.perf_counter() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.perf_counter()
            logger.warning("%s (logged at most once a minute)", text)


class _Connection(asyncio.Protocol):
    """One client's connection. It passes every event on to uvicorn's protocol, and knows whether it is idle.

    The connection is in `open_connections` from before its TLS handshake until its socket closes.
    """

    opening: asyncio.Task[None]
    """The task that makes the transport, which includes the TLS handshake."""

    def __init__(
        self, open_connections: set["_Connection"], http_protocol: Callable[["_Connection"], asyncio.Protocol]
    ) -> None:
        self._http = http_protocol(self)
        self._transport: asyncio.Transport | None = None
        self._requests = 0
        self._paused_at: float | None = None
        self.used = False
        self.idle_since = time.perf_counter()
        self._open = open_connections
        self._open.add(self)

    @property
    def idle(self) -> bool:
        """Return whether the connection has no request in progress and nothing left to send.

        Half a head is no request.
        """
        if self._requests:
            return False
        return self._transport is None or self._transport.get_write_buffer_size() == 0

    @property
    def unread_seconds(self) -> float:
        """Return how long the client has left a reply waiting."""
        if self._paused_at is not None:
            return time.perf_counter() - self._paused_at
        if self._requests or self.idle:
            return 0.0
        return time.perf_counter() - self.idle_since  # The end of a reply is unsent, but too short to pause writing.

    @contextlib.contextmanager
    def serving_request(self) -> Iterator[None]:
        self.used = True
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self.idle_since = time.perf_counter()

    def drop(self) -> None:
        """Close the connection at once, even during its TLS handshake."""
        self._open.discard(self)
        if self._transport:
            self._transport.abort()
        else:
            self.opening.cancel()

    def forget_unless_made(self, opening: asyncio.Task[None]) -> None:
        """Stop counting a connection whose opening failed. asyncio does not call `connection_lost` for it."""
        if self._transport is None:
            self._open.discard(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.discard(self)
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._paused_at = time.perf_counter()
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._paused_at = None
        self._http.resume_writing()


def _reporting_requests(app: ASGIApp) -> ASGIApp:
    """Wrap an application, so that each connection knows when it has a request in progress."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        with scope["state"][_STATE_KEY].serving_request():
            await app(scope, receive, partial(_send_in_pieces, send))

    return wrapped


async def _send_in_pieces(send: Send, message: Message) -> None:
    """Send a message, and a large body in several messages.

    The transport then never holds a copy of the whole body. And writing resumes after each piece, which shows that a
    slow client is still reading.
    """
    body = message.get("body", b"")
    start = 0
    while len(body) - start > _WRITE_BYTES:
        await send({"type": "http.response.body", "body": body[start : start + _WRITE_BYTES], "more_body": True})
        start += _WRITE_BYTES
    await send({**message, "body": body[start:]} if start else message)


class _Refusal(asyncio.Protocol):
    """Sends one response, and discards what the client sends until the client closes.

    Closing a socket with unread data resets the connection, and the client would then lose the response.
    """

    def __init__(self, response: bytes) -> None:
        self._response = response
        self.transport: asyncio.Transport | None = None
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.write(self._response)

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self.closed.set()


class _ClientSocket(socket.socket):
    """A socket whose `shutdown` never raises."""

    def shutdown(self, how: int) -> None:
        # After a reset this fails, and on Windows asyncio would then print a traceback and not close the socket.
        with contextlib.suppress(OSError):
            super().shutdown(how)


def _overloaded_response(message: str) -> bytes:
    """Return a whole 503 response. No route is known yet, so its body suits both OpenAI's and Anthropic's clients."""
    body = json.dumps({"type": "error", "error": {"type": "overloaded_error", "message": message, "code": 503}})
    head = f"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return f"{head}\r\nretry-after: 2\r\nconnection: close\r\n\r\n{body}".encode()


def _client_left(error: OSError) -> bool:
    """Tell whether an accept failed only because the client had already left.

    Windows has many codes for this case. All are below Winsock's codes, which are about the listener or the machine.
    """
    return isinstance(error, ConnectionError) or 0 < (getattr(error, "winerror", None) or 0) < 10000


def _log_unless_accept(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log the event loop's errors, except for failed accepts. On Windows, asyncio reports those a second time."""
    if "accept_coro" not in repr(context.get("future")):
        loop.default_exception_handler(context)
