"""Runs `tandem serve`: starts the engine, answers HTTP until told to stop, and leaves no worker behind."""

import contextlib
import dataclasses
import logging
import signal
import socket
import ssl
import sys
from collections.abc import Iterator
from types import FrameType

from tandem import __version__
from tandem.cli.launch import Launch, apply_launch, launch_parser, parse_launch
from tandem.cli.listener import claim
from tandem.cli.repeated_errors import limit_repeated_errors
from tandem.cli.report.run_record import RunRecord
from tandem.errors import TandemError

logger = logging.getLogger(__name__)

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
_OPEN_FILES = 65_536


def main(argv: list[str]) -> int:
    return serve(parse_launch(launch_parser("tandem serve", "Serve a model over the cards of this machine."), argv))


def serve(launch: Launch) -> int:
    apply_launch(launch)
    with RunRecord(launch) as record:
        return _serve_until_stopped(launch, record)


def _serve_until_stopped(launch: Launch, record: RunRecord) -> int:
    limit_repeated_errors()
    _raise_file_limit()
    for number in STOP_SIGNALS:
        signal.signal(number, _interrupt)
    logger.info("Tandem %s is starting %s", __version__, launch.engine.model)
    # The engine's thread feeds the cards between the HTTP thread's turns; the default turn is 5 ms.
    sys.setswitchinterval(0.001)
    try:
        if launch.engine.node_rank > 0:
            from tandem.engine.remote_node import run_node

            return run_node(launch.engine)
        _check_certificate(launch)
        with claim(launch.server.host, launch.server.port) as listener:
            return _serve_on(listener, launch, record)
    except KeyboardInterrupt:
        logger.info("Stopped")
        return 130


def _serve_on(listener: socket.socket, launch: Launch, record: RunRecord) -> int:
    # Imported here, so that a wrong flag or a taken port is reported at once.
    with _stop_signals_deferred():
        from tandem.cli.doctor.machine import driver_warnings
        from tandem.engine.engine import AsyncEngine
        from tandem.placement.replicas import prepare_replicas

    settings = dataclasses.replace(launch.server, port=listener.getsockname()[1])
    deployments = prepare_replicas(launch.engine)
    for warning in driver_warnings([rank.card for deployment in deployments for rank in deployment.placements]):
        logger.warning("%s", warning)
    engine = AsyncEngine(*deployments, save_fault=record.save_fault)
    try:
        # The workers take seconds to import PyTorch. Meanwhile this process imports the API and reads the tokenizer.
        with _stop_signals_deferred():
            engine.launch()
            from tandem.api.app import create_app
            from tandem.cli.http_server import answer_until_stopped

            app = create_app(engine, deployments[0].config, deployments[0].folder, launch.engine, settings)
        engine.start()
        record.save_status(engine.status())
        return answer_until_stopped(app, engine, listener, launch, STOP_SIGNALS)
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        engine.close()


def _raise_file_limit() -> None:
    """Raise the limit on open files, for the workers too.

    The usual soft limit of 1,024 is less than the requests that may wait.
    """
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def _stop_signals_deferred() -> Iterator[None]:
    """Act on a stop signal only when the block ends.

    Libraries that are loading can lose a KeyboardInterrupt, or make Python end with another exit code because of one.
    """
    received: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, _interrupt)
    if received:
        raise KeyboardInterrupt


def _check_certificate(launch: Launch) -> None:
    if certificate := launch.process.ssl_certfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, launch.process.ssl_keyfile)
        except OSError as error:
            raise TandemError(f"Cannot use --ssl-certfile {certificate} and its key: {error.strerror}.") from None
