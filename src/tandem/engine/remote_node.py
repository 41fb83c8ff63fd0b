"""Runs a node other than the first. Such a node serves no HTTP, and starts workers whenever the master asks."""

import contextlib
import functools
import logging
import socket
import time

from msgspec.structs import replace

from tandem import __version__
from tandem.checkpoint.open import open_checkpoint
from tandem.contracts.messages import SECRET_VARIABLE
from tandem.errors import TandemError
from tandem.host import cluster
from tandem.host.cluster import Exited, Join, NodeStacks, SendStacks, Shutdown, StartWorkers
from tandem.host.wire import Wire
from tandem.host.worker_process import WorkerProcess, spawn_local_workers, stacks_by_rank
from tandem.placement.devices import local_cards
from tandem.settings import EngineSettings

log = logging.getLogger("tandem")

_RETRY_SECONDS = 0.5


def run_node(settings: EngineSettings) -> int:
    """Join the master again after each restart of the workers, until the master stops. Returns the exit code."""
    checkpoint = open_checkpoint(settings)
    join = Join(settings.node_rank, settings.nnodes, __version__, local_cards(settings), checkpoint.folder)
    log.info("Node %d is joining %s:%d", settings.node_rank, settings.master_addr, settings.master_port)
    while True:
        with contextlib.closing(_connect(settings)) as wire:
            shutdown = _serve_master(wire, join, settings, checkpoint.draft_folder)
        if shutdown and shutdown.error:
            raise TandemError(shutdown.error)
        if shutdown:
            log.info("The master has stopped")
            return 0
        time.sleep(_RETRY_SECONDS)


def _connect(settings: EngineSettings) -> Wire:
    """Connect to the master, and retry while the master is not listening yet."""
    deadline = time.perf_counter() + cluster.MEETING_SECONDS
    while True:
        try:
            connection = socket.create_connection((settings.master_addr, settings.master_port), timeout=3)
        except OSError as error:
            if time.perf_counter() > deadline:
                raise TandemError(
                    f"Cannot reach the master at {settings.master_addr}:{settings.master_port} ({error}). "
                    "Check --master-addr, --master-port and the firewall."
                ) from None
            time.sleep(_RETRY_SECONDS)
        else:
            connection.settimeout(None)
            cluster.keep_alive(connection)
            return Wire(connection, StartWorkers | SendStacks | Shutdown)


def _serve_master(wire: Wire, join: Join, settings: EngineSettings, draft_folder: str | None) -> Shutdown | None:
    """Run this node's workers for as long as one connection lasts.

    Returns the master's Shutdown message, or None if the connection closed without one.
    """
    workers: list[WorkerProcess] = []
    try:
        wire.send(join)
        while not isinstance(message := wire.receive(), Shutdown):
            if isinstance(message, SendStacks):
                wire.send(NodeStacks(stacks_by_rank(workers)))
                continue
            if message.deployment.draft_folder and not draft_folder:
                raise TandemError("The master drafts with a draft model. Give this node --draft-model too.")
            deployment = replace(message.deployment, draft_folder=draft_folder)
            log.info("Starting this node's ranks")
            variables = cluster.interface_variables(wire.connection.getsockname()[0]) | {
                SECRET_VARIABLE: message.secret
            }
            master, on_exit = (settings.master_addr, settings.master_port), functools.partial(_report_exit, wire)
            workers.extend(spawn_local_workers(deployment, settings.node_rank, master, variables, on_exit))
        return message
    except OSError as error:
        if workers:
            log.warning("Lost the master (%s); stopping this node's workers and joining again", error)
        return None
    finally:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.wait(10)


def _report_exit(wire: Wire, rank: int, code: int, output: str) -> None:
    with contextlib.suppress(OSError):
        wire.send(Exited(rank, code, output))
