"""Runs the HTTP server until a signal or a failed engine stops it.

The first signal lets running requests finish. The second signal aborts them.
"""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import uvicorn

from tandem.cli.launch import Launch
from tandem.cli.listener import open_to_clients
from tandem.connections import BoundedServer
from tandem.errors import TandemError

if TYPE_CHECKING:
    from tandem.engine.engine import AsyncEngine

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 5
"""After the engine stops, clients have this long to read the end of their answers."""
_POLL_SECONDS = 0.02


def answer_until_stopped(
    app: Any, engine: "AsyncEngine", listener: socket.socket, launch: Launch, signals: list[int]
) -> int:
    """Serve `app` until one of `signals` stops it, and return the exit code. Raises TandemError if the engine fails."""
    library_log = logging.getLogger("uvicorn")
    library_log.handlers = logging.getLogger("tandem").handlers
    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        log_level="error",  # uvicorn would warn about each malformed request, which already got a 400.
        access_log=False,
        server_header=False,
        # Longer than clients keep idle connections, so that none is closed just as a request is sent on it.
        timeout_keep_alive=120,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        ssl_certfile=launch.process.ssl_certfile,
        ssl_keyfile=launch.process.ssl_keyfile,
    )
    server = _Server(config, engine, app.state.service.is_generating, launch)
    for number in signals:
        signal.signal(number, server.count_signal)
    asyncio.run(server.serve([listener]))
    if engine.failure.done():
        raise TandemError(f"The engine has stopped for good. {engine.failure.result()}")
    logger.info("Stopped")
    return 130 if server.aborted else 0


def finish_answers(engine: "AsyncEngine", is_generating: Callable[[], bool], timeout: float) -> None:
    """Refuse new requests, and block until every running answer has finished or `timeout` seconds have passed."""
    deadline = time.perf_counter() + timeout
    engine.drain(timeout)
    # The engine is empty for a moment between a request's end and the request that continues its answer.
    while is_generating() and time.perf_counter() < deadline:
        time.sleep(_POLL_SECONDS)
    engine.drain(max(deadline - time.perf_counter(), 0))


class _Server(BoundedServer):
    """The HTTP server of `tandem serve`. It logs when it is ready, and stops the engine before it stops itself."""

    def __init__(
        self, config: uvicorn.Config, engine: "AsyncEngine", is_generating: Callable[[], bool], launch: Launch
    ) -> None:
        super().__init__(config)
        self._engine = engine
        self._is_generating = is_generating
        self._launch = launch
        self._signals = 0
        self._drain: threading.Thread | None = None

    def count_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals += 1

    @property
    def aborted(self) -> bool:
        return self._signals > 1

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets is not None
        open_to_clients(sockets[0])
        await super().startup(sockets)
        gc.collect()
        gc.freeze()  # Otherwise each full collection walks all imported modules, and stalls every stream.
        self._announce(*sockets[0].getsockname()[:2])

    async def on_tick(self, counter: int) -> bool:
        """Check for signals and for a failed engine. uvicorn calls this ten times a second, and stops on True."""
        if self._signals and self._drain is None:
            timeout = self._launch.process.shutdown_timeout
            logger.info("Stopping: running requests get %g s to finish. A second signal aborts them", timeout)
            arguments = (self._engine, self._is_generating, timeout)
            self._drain = threading.Thread(target=finish_answers, args=arguments, name="drain", daemon=True)
            self._drain.start()
        drained = self._drain is not None and not self._drain.is_alive()
        if drained or self.aborted or self._engine.failure.done():
            # Close the engine first, so that unfinished requests get their error while their connections are open.
            await asyncio.to_thread(self._engine.close)
            return True
        return await super().on_tick(counter)

    def _announce(self, host: str, port: int) -> None:
        address, settings = ipaddress.ip_address(host), self._launch.server
        if not address.is_loopback and not settings.api_keys:
            logger.warning("Other machines can reach this server and it asks for no key; --api-key sets one")
        shown = "127.0.0.1" if address.is_unspecified else host
        if address.version == 6:
            shown = "[::1]" if address.is_unspecified else f"[{host}]"
        url = f"{'https' if self.config.is_ssl else 'http'}://{shown}:{port}"
        name = settings.served_model_names[0] if settings.served_model_names else self._launch.engine.model
        logger.info("Ready at %s (API at /v1, model %s, listening on %s)", url, name, host)
