"""What clients can do to the port, on a small application in this process."""

import asyncio
import contextlib
import errno
import logging
import socket
import struct
import sys
import threading
import time

import httpx
import pytest
import uvicorn

from tandem import connections
from tandem.connections import BoundedServer
from tandem.qualify.client import Endpoint
from tandem.qualify.soak import proxy
from tests.support.waiting import until

GET = b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"


class Application:
    """Answers with the body's length. Under /held it first waits for `release`."""

    def __init__(self):
        self.release = threading.Event()
        self.held = 0

    async def __call__(self, scope, receive, send):
        if scope["path"] == "/held":
            self.held += 1
            while not self.release.is_set():
                await asyncio.sleep(0.02)
        size, message = 0, {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            size += len(message.get("body", b""))
        body = f"{size} bytes".encode()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})


@pytest.fixture
def application():
    return Application()


@contextlib.contextmanager
def serving(application):
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        config = uvicorn.Config(application, interface="asgi3", lifespan="off", log_config=None, access_log=False)
        server = BoundedServer(config)
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
        thread.start()
        try:
            yield listener.getsockname()
        finally:
            application.release.set()
            server.should_exit = True
            thread.join()


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(address, data=b""):
            client = stack.enter_context(socket.create_connection(address, timeout=60))
            client.sendall(data)
            return client

        yield connect


@pytest.fixture(autouse=True)
def no_error_is_logged(caplog):
    yield
    assert [record.message for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


def post(path, length, *headers):
    return "\r\n".join([f"POST {path} HTTP/1.1", "host: here", f"content-length: {length}", *headers, "", ""]).encode()


def answer(client):
    """What the server sends until the end of an answer or of the connection."""
    data = b""
    with contextlib.suppress(ConnectionError):
        while not data.endswith((b" bytes", b"}}", b"\n0\r\n\r\n")) and (more := client.recv(4096)):
            data += more
    return data


def reset(address, data):
    with socket.create_connection(address) as client:
        client.setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
        )
        client.sendall(data)


def survives_resets_and_holds_600_connections(address, connect):
    for turn in range(300):
        reset(address, [b"", GET[:9], post("/", 9)][turn % 3])
    clients = [connect(address) for _ in range(600)]
    for client in (clients[0], clients[-1]):
        client.sendall(GET)
        assert b"0 bytes" in answer(client)


def test_the_port_survives_resets_and_holds_600_connections(application, connect, open_files):
    with serving(application) as address:
        survives_resets_and_holds_600_connections(address, connect)


def test_so_does_the_soaks_proxy(application, connect, open_files):
    async def through_proxy(port):
        endpoint = Endpoint(f"http://127.0.0.1:{port}/v1")
        async with endpoint.http, proxy.serving(endpoint, 0, lambda call, reply: None) as url:
            address = ("127.0.0.1", httpx.URL(url).port)
            await asyncio.to_thread(survives_resets_and_holds_600_connections, address, connect)

    with serving(application) as address:
        asyncio.run(through_proxy(address[1]))


def test_failed_accepts_cost_one_warning_and_not_the_port(application, connect, monkeypatch, caplog):
    errors = [ConnectionAbortedError(), *[OSError(errno.EMFILE, "Too many open files")] * 3]
    loop = asyncio.ProactorEventLoop if sys.platform == "win32" else asyncio.SelectorEventLoop
    accept = loop.sock_accept

    async def failing(self, listener):
        if errors:
            raise errors.pop()
        return await accept(self, listener)

    monkeypatch.setattr(loop, "sock_accept", failing)
    with serving(application) as address:
        assert answer(connect(address, GET)).endswith(b"0 bytes")
    assert caplog.text.count("Too many open files") == 1


def test_a_full_server_drops_its_longest_idle_connection_for_a_new_one(application, connect, monkeypatch):
    monkeypatch.setattr(connections, "connection_limit", lambda files_each: 3)
    with serving(application) as address:
        busy = connect(address, post("/held", 0))
        until(lambda: application.held)
        older = connect(address, GET[:9])
        time.sleep(0.1)
        newer = connect(address)
        assert answer(connect(address, GET)).endswith(b"0 bytes")
        assert answer(older) == b""
        newer.sendall(GET)
        application.release.set()
        assert answer(newer).endswith(b"0 bytes") and answer(busy).endswith(b"0 bytes")


def test_a_server_full_of_requests_refuses_the_rest_and_then_recovers(application, connect, monkeypatch, caplog):
    monkeypatch.setattr(connections, "connection_limit", lambda files_each: 3)
    with serving(application) as address, httpx.Client(base_url="http://{}:{}".format(*address)) as http:
        busy = [connect(address, post("/held", 0)) for _ in range(3)]
        until(lambda: application.held == 3)
        for _ in range(20):
            refusal = http.post("/", content=b"x" * 200_000)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "2")
            assert "All 3 connections are in use" in refusal.json()["error"]["message"]
        application.release.set()
        assert all(answer(client).endswith(b"0 bytes") for client in busy)
        assert http.get("/").status_code == 200
    assert caplog.text.count("connections are in use") == 1


def test_only_clients_that_keep_the_server_waiting_are_closed(application, connect, monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 1.0)
    with serving(application) as address:
        mute, trickling = connect(address), connect(address, GET[:9])
        slow, kept_alive = connect(address, post("/", 20)), connect(address, GET)
        unanswered = connect(address, post("/held", 0))
        uninvited = connect(address, post("/held", 2, "expect: 100-continue"))
        unread = connect(address, post("/held", 100_001) + b"x" * 100_000)
        assert answer(kept_alive).endswith(b"0 bytes")
        for _ in range(20):
            time.sleep(0.1)
            slow.sendall(b"x")
            with contextlib.suppress(ConnectionError):
                trickling.sendall(b"x")
        trickling.settimeout(0.5)
        assert answer(mute) == answer(trickling) == b""
        assert answer(slow).endswith(b"20 bytes")
        application.release.set()
        assert uninvited.recv(4096).startswith(b"HTTP/1.1 100")
        for client, rest, size in [
            (kept_alive, GET, 0),
            (unanswered, b"", 0),
            (uninvited, b"xx", 2),
            (unread, b"x", 100_001),
        ]:
            client.sendall(rest)
            assert answer(client).endswith(b"\n%d bytes" % size)


def test_a_client_that_reads_slowly_gets_a_large_reply_and_one_that_stops_is_dropped(connect, monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 1.0)
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 2.0)
    size = 48 << 20

    class Large(Application):
        async def __call__(self, scope, receive, send):
            await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % size)]})
            await send({"type": "http.response.body", "body": bytes(size)})

    def read(client, pause):
        total = 0
        with contextlib.suppress(ConnectionError), client.makefile("rb") as file:
            while total < size and (data := file.read(1 << 20)):
                total += len(data)
                time.sleep(pause)
        return total

    with serving(Large()) as address:
        request = GET.replace(b"\r\n\r\n", b"\r\nconnection: close\r\n\r\n")
        slow, stopped = connect(address, request), connect(address, request)
        assert read(slow, 0.1) >= size > read(stopped, 0)
