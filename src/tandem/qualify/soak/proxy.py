"""Passes live traffic through to the server unchanged, and shows each finished exchange to an observer."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import httpx
import uvicorn

from tandem.connections import BoundedServer
from tandem.errors import TandemError
from tandem.host_names import cannot_be_rebound, host_name
from tandem.qualify.client import Endpoint, broken_connection
from tandem.qualify.reply import CHAT, RAW, Assembler, Call, Fault, Reply, error_message

Observer = Callable[[Call, Reply], None]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]

WATCHED_ROUTES = (CHAT, RAW, "/messages", "/responses")
_PER_HOP = frozenset(
    (b"host", b"connection", b"keep-alive", b"transfer-encoding", b"content-length", b"accept-encoding", b"expect")
)


class _Server(BoundedServer):
    """The proxy's HTTP server. It accepts half as many connections, because each needs a second socket."""

    files_per_connection = 2  # the client's, and the one to the server


@contextlib.asynccontextmanager
async def serving(endpoint: Endpoint, port: int, observe: Observer) -> AsyncIterator[str]:
    """Listens on the loopback interface, and yields the base URL for clients."""
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=2048)
    except OSError as error:
        raise TandemError(f"Cannot listen on port {port}: {error.strerror}. Choose another --proxy port.") from error
    config = uvicorn.Config(
        _Relay(endpoint, observe),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="critical",
        server_header=False,
        date_header=False,
        timeout_graceful_shutdown=60,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}{httpx.URL(endpoint.base).path}"
    finally:
        server.should_exit = True
        await task
        listener.close()


def prompt_text(value: Any) -> str:
    """Return every string in a request."""
    if isinstance(value, dict | list):
        return "\n".join(prompt_text(item) for item in (value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


class _Relay:
    """Clients bring their own key: the soak's is never added to their requests."""

    def __init__(self, endpoint: Endpoint, observe: Observer) -> None:
        self.endpoint = endpoint
        self.observe = observe

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        # The server cannot make this check itself, because the proxy replaces the header.
        if not cannot_be_rebound(host_name(dict(scope["headers"]).get(b"host", b"localhost").decode("latin-1"))):
            await _send_error(send, 403, "forbidden", "The soak's proxy answers only to localhost and 127.0.0.1.")
            return
        content = b""
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            content += message.get("body", b"")
            if not message.get("more_body"):
                break
        call = _watched_call(scope, content)
        reply = Reply(sent=call.body if call else {}, started=self.endpoint.clock())
        forwarding = asyncio.create_task(self._forward(scope, content, reply, call is not None, send))
        hung_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((forwarding, hung_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            forwarding.cancel()
            hung_up.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await forwarding
        reply.ended = reply.ended or self.endpoint.clock()
        if call:
            self.observe(call, reply)

    async def _forward(self, scope: dict[str, Any], content: bytes, reply: Reply, watched: bool, send: Send) -> None:
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        url = httpx.URL(self.endpoint.base).copy_with(raw_path=b"/" + scope["raw_path"].lstrip(b"/") + query)
        headers = [(name, value) for name, value in scope["headers"] if name not in _PER_HOP]
        headers.append((b"accept-encoding", b"identity"))
        try:
            async with self.endpoint.http.stream(scope["method"], url, content=content, headers=headers) as response:
                reply.status = response.status_code
                kept = [(name, value) for name, value in response.headers.raw if name.lower() not in _PER_HOP]
                await send({"type": "http.response.start", "status": response.status_code, "headers": kept})
                assembler = Assembler(reply, "text/event-stream" in response.headers.get("content-type", ""))
                async for data in response.aiter_raw():
                    if not response.is_success:
                        reply.failure = Fault("server error", f"HTTP {reply.status}: {error_message(data)}")
                    elif watched:
                        assembler.feed(data, self.endpoint.clock())
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                assembler.finish(self.endpoint.clock())
            await send({"type": "http.response.body"})
        except httpx.HTTPError as error:
            reply.failure = broken_connection(reply, error)
            if reply.status is None:  # Otherwise the response is left unfinished, as the server left it.
                await _send_error(send, 502, "bad_gateway", str(reply.failure))


async def _send_error(send: Send, status: int, kind: str, message: str) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send(
        {"type": "http.response.body", "body": json.dumps({"error": {"message": message, "type": kind}}).encode()}
    )


def _watched_call(scope: dict[str, Any], content: bytes) -> Call | None:
    route = next((route for route in WATCHED_ROUTES if scope["path"].endswith(route)), None)
    try:
        body = json.loads(content) if route and scope["method"] == "POST" else None
    except ValueError:
        return None
    return Call("live traffic", route, body) if route and isinstance(body, dict) else None
