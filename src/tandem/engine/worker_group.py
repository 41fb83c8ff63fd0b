"""One start of every rank. A group is never mended: after any fault it is stopped and replaced."""

import contextlib
import functools
import hmac
import logging
import queue
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from tandem.contracts.components import Component
from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import DiskJob, DiskResult
from tandem.contracts.messages import (
    SECRET_VARIABLE,
    Assignment,
    Failure,
    FromWorker,
    Hello,
    Progress,
    Publish,
    Ready,
)
from tandem.contracts.step import StepMasks, StepOutput, StepPlan
from tandem.engine.faults import Fault, RankStatus, diagnose, disagreement
from tandem.host import cluster
from tandem.host.cluster import Exited, Join, Shutdown, StartWorkers
from tandem.host.wire import Wire, frame
from tandem.host.worker_process import WorkerProcess, spawn_local_workers

log = logging.getLogger("tandem")

_ERROR_OUTPUT_SECONDS = 0.3
_EXIT_SECONDS = 10.0

OnResult = Callable[["WorkerGroup", StepOutput | DiskResult], None]


class WorkerGroup:
    def __init__(self, deployment: Deployment, disabled: dict[Component, str], on_result: OnResult) -> None:
        self.ranks = [RankStatus(rank) for rank in range(len(deployment.placements))]
        self.alarm: Future[None] = Future()
        """Set at the first sign of trouble, or when stopped."""
        self.news = threading.Event()
        """Set whenever a rank or a node has said something about starting."""
        self._deployment = deployment
        self._banned = disabled
        self._on_result = on_result
        self._secret = secrets.token_hex(16)
        self._lock = threading.RLock()
        self._stopped = False
        self._failed: list[RankStatus] = []
        self._processes: list[WorkerProcess] = []
        self._connections: list[socket.socket] = []
        self._nodes: dict[int, tuple[Wire, str]] = {}
        # Each rank has its own sending thread, so a frozen one with a full socket blocks nobody.
        self._outboxes: list[queue.SimpleQueue[bytes | None]] = [queue.SimpleQueue() for _ in self.ranks]
        self._outputs = {one.shard.rank: deque[StepOutput]() for one in deployment.placements if one.shard.is_last}
        self._disagreement: Fault | None = None

    @property
    def missing_nodes(self) -> list[int]:
        return sorted({placement.node for placement in self._deployment.placements} - {0, *self._nodes.copy()})

    def launch(self, host: str, port: int) -> None:
        """The caller listens there, and hands each connection to `welcome`."""
        interface = cluster.interface_variables(host) if self._deployment.settings.nnodes > 1 else {}
        with self._lock:
            if self._stopped:
                return
            variables = interface | {SECRET_VARIABLE: self._secret}
            self._processes.extend(spawn_local_workers(self._deployment, 0, (host, port), variables, self._exited))

    def welcome(self, connection: socket.socket) -> None:
        _in_background(functools.partial(self._handshake, connection))

    def send(self, message: StepPlan | StepMasks | Publish | DiskJob) -> None:
        data = frame(message)
        for outbox in self._outboxes:
            outbox.put(data)

    def fault(self) -> Fault:
        """What set off the alarm. Waits a moment for exit codes and error output."""
        time.sleep(_ERROR_OUTPUT_SECONDS)
        with self._lock:
            return diagnose(self._failed) if self._failed else self._disagreement or Fault("the workers were stopped")

    def stop(self, shutdown: Shutdown | None = None) -> None:
        """Kill every rank, and wait until this machine's have let go of their cards."""
        with self._lock:
            self._stopped = True
            self._raise_alarm()
            for process in self._processes:
                process.kill()
            for outbox in self._outboxes:
                outbox.put(None)
            for wire, _ in self._nodes.values():
                with contextlib.suppress(OSError):
                    if shutdown:
                        wire.send(shutdown)
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        deadline = time.perf_counter() + _EXIT_SECONDS
        if not all([process.wait(deadline - time.perf_counter()) for process in self._processes]):  # noqa: C419
            log.error("A worker is stuck in the driver and cannot be killed. Its card may need a reboot.")

    def _handshake(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.closing(Wire(connection, FromWorker | Join | Exited)) as wire:
            connection.settimeout(cluster.GREETING_SECONDS)
            greeting = wire.receive(cluster.GREETING_BYTES)
            connection.settimeout(None)
            if isinstance(greeting, Hello):
                if hmac.compare_digest(greeting.secret.encode(), self._secret.encode()) and self._register(connection):
                    self._serve_rank(wire, self.ranks[greeting.rank])
            elif isinstance(greeting, Join) and cluster.welcome(wire, greeting, self._deployment.settings):
                self._serve_node(wire, greeting)

    def _register(self, connection: socket.socket) -> bool:
        with self._lock:
            self._connections.append(connection)
            return not self._stopped

    def _serve_rank(self, wire: Wire, status: RankStatus) -> None:
        deployment = self._deployment
        if node := deployment.placements[status.rank].node:
            deployment = replace(deployment, folder=self._nodes[node][1])
        try:
            wire.send(Assignment(deployment, self._banned))
            _in_background(functools.partial(_pump, self._outboxes[status.rank], wire))
            while not isinstance(message := wire.receive(), Failure):
                if isinstance(message, StepOutput):
                    self._take_output(status, message)
                    continue
                if isinstance(message, DiskResult):
                    self._on_result(self, message)
                    continue
                if isinstance(message, Publish):
                    self.send(message)
                    continue
                if isinstance(message, Progress):
                    status.progress = message
                elif isinstance(message, Ready):
                    status.ready = message
                self.news.set()
            status.failure = message
        finally:
            self._mark_failed(status)

    def _take_output(self, status: RankStatus, output: StepOutput) -> None:
        """Each rank of the last stage samples and drafts for itself, so a step counts once all have said the same."""
        with self._lock:
            self._outputs[status.rank].append(output)
            if self._disagreement or not all(self._outputs.values()):
                return
            outputs = {rank: waiting.popleft() for rank, waiting in self._outputs.items()}
            self._disagreement = disagreement(outputs)
            if self._disagreement:
                self._raise_alarm()
            else:
                self._on_result(self, outputs[min(outputs)])

    def _serve_node(self, wire: Wire, join: Join) -> None:
        with self._lock:
            if join.node in self._nodes or not self._register(wire.connection):
                return
            self._nodes[join.node] = (wire, join.folder)
        ranks = [placement.shard.rank for placement in self._deployment.placements if placement.node == join.node]
        try:
            cluster.keep_alive(wire.connection)
            wire.send(StartWorkers(self._deployment, self._secret))
            self.news.set()
            while isinstance(message := wire.receive(), Exited) and message.rank in ranks:
                self._exited(message.rank, message.code, message.output)
        finally:
            for rank in ranks:
                self._mark_failed(self.ranks[rank])

    def _exited(self, rank: int, code: int, output: str) -> None:
        status = self.ranks[rank]
        status.exit_code, status.output = code, output
        self._mark_failed(status)

    def _mark_failed(self, status: RankStatus) -> None:
        with self._lock:
            if not self._stopped and status not in self._failed:
                self._failed.append(status)
                self._raise_alarm()

    def _raise_alarm(self) -> None:
        if not self.alarm.done():
            self.alarm.set_result(None)
        self.news.set()


def _pump(outbox: "queue.SimpleQueue[bytes | None]", wire: Wire) -> None:
    with contextlib.suppress(OSError):  # The receiving thread reports a broken connection.
        while (data := outbox.get()) is not None:
            wire.send(data)


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="tandem-workers", daemon=True).start()
