"""uvicorn with an accept loop of its own, so that no client can close the port or use up the open files.

asyncio's loop accepts without limit, and on Windows closes the listener at the first error (python/cpython#93821).
"""

import asyncio
import contextlib
import json
import logging
import math
import socket
import sys
import time
from collections.abc import Coroutine, Iterator
from http import HTTPStatus
from typing import Any, cast

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 16384
RESERVED_FILES = 256
"""For restarting workers, fetching images and refusing clients."""
REQUEST_SECONDS = 30.0
"""For a new connection's request head, and between two pieces of a body."""
_GRACE_SECONDS = 1.0
"""A full server gives a client this long to send its request, or to read its refusal."""
_REFUSALS_AT_ONCE = 16
_WARNING_SECONDS = 60.0


def connection_limit(files_each: int = 1) -> int:
    if sys.platform == "win32":  # Sockets are not files there.
        return MAX_CONNECTIONS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(max(files - RESERVED_FILES, files // 2) // files_each, MAX_CONNECTIONS)


class BoundedServer(uvicorn.Server):
    """Serves one listening socket. When it is full, the longest idle connection makes way; with none, a 503."""

    files_per_connection = 1

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._open: set[_Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._refusals = asyncio.Semaphore(_REFUSALS_AT_ONCE)
        self._warned_at = -math.inf

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are the command's to handle.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets is not None
        await super().startup([])
        asyncio.get_running_loop().set_exception_handler(_log_unless_accept)
        self._spawn(self._accept(sockets[0]))
        self._spawn(self._close_silent())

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
                connection = _Connection(self, self._open)
                connection.opening = self._spawn(self._connect(connection, client))
                connection.opening.add_done_callback(connection.forget_unless_made)
            else:
                reason = f"All {limit} connections are in use. Try again shortly, or raise the server's `ulimit -n`."
                self._warn(reason)
                await self._refusals.acquire()
                self._spawn(self._refuse(client, reason)).add_done_callback(lambda _: self._refusals.release())

    async def _make_room(self, limit: int) -> bool:
        arrived = time.perf_counter()
        while len(self._open) >= limit:
            oldest = self._longest_idle()
            if oldest is None or oldest.active_at > arrived:
                return False
            if time.perf_counter() - oldest.active_at < _GRACE_SECONDS:
                await asyncio.sleep(0.02)
            else:
                oldest.drop()
                await asyncio.sleep(0)  # Its socket closes in the loop's next turn.
        return True

    def _longest_idle(self) -> "_Connection | None":
        return min((each for each in self._open if each.idle), key=lambda each: each.active_at, default=None)

    async def _connect(self, protocol: asyncio.Protocol, client: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, client, ssl=self.config.ssl)
        except OSError:  # A failed TLS handshake, or a reset.
            client.close()

    async def _refuse(self, client: socket.socket, reason: str) -> None:
        refusal = _Refusal(_error_response(HTTPStatus.SERVICE_UNAVAILABLE, reason))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_SECONDS):
                    await self._connect(refusal, client)
                    if refusal.transport:
                        await refusal.closed.wait()
        finally:
            if refusal.transport:
                refusal.transport.abort()

    async def _close_silent(self) -> None:
        while True:
            await asyncio.sleep(REQUEST_SECONDS / 10)
            for connection in list(self._open):
                connection.close_if_silent()

    def _warn(self, text: str) -> None:
        if time.perf_counter() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.perf_counter()
            logger.warning("%s (said at most once a minute)", text)


class _Connection(H11Protocol):
    """A member of `open_connections` from before its TLS handshake until its socket closes."""

    opening: asyncio.Task[None]

    def __init__(self, server: uvicorn.Server, open_connections: set["_Connection"]) -> None:
        super().__init__(server.config, server.server_state, server.lifespan.state)
        self.active_at = time.perf_counter()
        self._open = open_connections
        self._open.add(self)

    @property
    def idle(self) -> bool:
        """It has no whole request head, and nothing left to send."""
        return self.conn.their_state is h11.IDLE and not (self.transport and self.transport.get_write_buffer_size())

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.conn.their_state is not h11.IDLE:  # A head gains no time by trickling in.
            self.active_at = time.perf_counter()

    def on_response_complete(self) -> None:
        self.active_at = time.perf_counter()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.discard(self)
        super().connection_lost(exc)

    def forget_unless_made(self, opening: asyncio.Task[None]) -> None:
        if not self.transport:
            self._open.discard(self)

    def drop(self) -> None:
        self._open.discard(self)
        if self.transport:
            self.transport.abort()
        else:
            self.opening.cancel()

    def close_if_silent(self) -> None:
        silence = time.perf_counter() - self.active_at
        if self.idle:
            if silence > REQUEST_SECONDS + (self.timeout_keep_alive if self.cycle else 0):
                self.drop()
        elif self.conn.their_state is h11.SEND_BODY and not self.transport.is_closing():
            if self.flow.read_paused or self.cycle.waiting_for_100_continue:  # The client is waiting for us.
                self.active_at = time.perf_counter()
            elif silence > REQUEST_SECONDS:
                if not self.cycle.response_started:
                    reason = f"No more of the request's body came for {REQUEST_SECONDS:g} s."
                    self.transport.write(_error_response(HTTPStatus.REQUEST_TIMEOUT, reason))
                self.transport.close()


class _Refusal(asyncio.Protocol):
    """Reads on after it has answered: closing on unread data would reset the connection, and lose the answer."""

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
    def shutdown(self, how: int) -> None:
        # After a reset this fails, and on Windows asyncio would then print a traceback and not close the socket.
        with contextlib.suppress(OSError):
            super().shutdown(how)


def _error_response(status: HTTPStatus, message: str) -> bytes:
    """No route is known yet, so the body is one that both OpenAI's and Anthropic's clients read."""
    kind = "overloaded_error" if status >= 500 else "invalid_request_error"
    body = json.dumps({"type": "error", "error": {"type": kind, "message": message, "code": status.value}})
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    return f"{head}\r\nretry-after: 2\r\nconnection: close\r\n\r\n{body}".encode()


def _client_left(error: OSError) -> bool:
    """Windows has many codes for it, all below those of Winsock, which are about the listener or the machine."""
    return isinstance(error, ConnectionError) or 0 < (getattr(error, "winerror", None) or 0) < 10000


def _log_unless_accept(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """On Windows, asyncio reports each failed accept a second time, from a task of its own."""
    if "accept_coro" not in repr(context.get("future")):
        loop.default_exception_handler(context)
