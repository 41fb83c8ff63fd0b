"""Starts one set of worker processes, and holds the front end's connections to them.

A group is never repaired. After any fault, the whole group is stopped and a new one is started. Each connection has a
thread that receives its messages.
"""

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
from tandem.host.cluster import Exited, Join, NodeStacks, SendStacks, Shutdown, StartWorkers
from tandem.host.stacks import WorkerStacks
from tandem.host.wire import Wire, frame
from tandem.host.worker_process import WorkerProcess, spawn_local_workers, stacks_by_rank

log = logging.getLogger("tandem")

_ERROR_OUTPUT_SECONDS = 0.3
_EXIT_SECONDS = 10.0
_NODE_STACKS_SECONDS = 5.0

OnResult = Callable[["WorkerGroup", StepOutput | DiskResult], None]


class WorkerGroup:
    """One process for each rank of a replica, on this machine and on other nodes."""

    def __init__(self, deployment: Deployment, disabled: dict[Component, str], on_result: OnResult) -> None:
        self.ranks = [RankStatus(rank) for rank in range(len(deployment.placements))]
        self.ended: Future[None] = Future()
        """Done when a rank fails, when ranks disagree, or when the group is stopped."""
        self.progress_made = threading.Event()
        """Set whenever a rank or a node reports on its start, and when the group ends."""
        self._deployment = deployment
        self._disabled = disabled
        self._on_result = on_result
        self._secret = secrets.token_hex(16)
        self._lock = threading.RLock()
        self._stopped = False
        self._failed: list[RankStatus] = []
        self._processes: list[WorkerProcess] = []
        self._connections: list[socket.socket] = []
        self._nodes: dict[int, tuple[Wire, str]] = {}
        """For each other node that has joined, its connection and its path to the model."""
        # Each rank has its own sending thread, so a frozen rank with a full socket blocks no other rank.
        self._outboxes: list[queue.SimpleQueue[bytes | None]] = [queue.SimpleQueue() for _ in self.ranks]
        self._outputs = {one.shard.rank: deque[StepOutput]() for one in deployment.placements if one.shard.is_last}
        """For each rank of the last stage, the outputs that some other rank has not sent yet."""
        self._disagreement: Fault | None = None
        self._plans_in_flight: deque[StepPlan] = deque()
        self._finished_plan: StepPlan | None = None
        self._node_stacks: queue.SimpleQueue[NodeStacks] = queue.SimpleQueue()

    @property
    def missing_nodes(self) -> list[int]:
        """Return the other nodes that have ranks in this group, and have not joined yet."""
        return sorted({placement.node for placement in self._deployment.placements} - {0, *self._nodes.copy()})

    def launch(self, host: str, port: int) -> None:
        """Start this machine's workers, which will connect to `host` and `port`.

        The caller must listen on that address, and pass each connection to `accept`.
        """
        interface = cluster.interface_variables(host) if self._deployment.settings.nnodes > 1 else {}
        with self._lock:
            if self._stopped:
                return
            variables = interface | {SECRET_VARIABLE: self._secret}
            self._processes.extend(spawn_local_workers(self._deployment, 0, (host, port), variables, self._exited))

    def accept(self, connection: socket.socket) -> None:
        """Serve a new connection from a rank or a node, on a thread of its own."""
        _in_background(functools.partial(self._handshake, connection))

    def send(self, message: StepPlan | StepMasks | Publish | DiskJob) -> None:
        """Send a message to every rank, without blocking."""
        data = frame(message)
        if isinstance(message, StepPlan):
            self._plans_in_flight.append(message)
        for outbox in self._outboxes:
            outbox.put(data)

    def fault(self) -> Fault:
        """Return why the group ended. Blocks for a moment, so that exit codes and error output can arrive."""
        time.sleep(_ERROR_OUTPUT_SECONDS)
        with self._lock:
            if self._failed:
                return diagnose(self._failed)
            return self._disagreement or Fault("the workers were stopped")

    def recent_plans(self) -> tuple[StepPlan | None, list[StepPlan]]:
        """Return the last plan that the ranks finished, and the plans that they have not answered."""
        with self._lock:
            return self._finished_plan, list(self._plans_in_flight.copy())

    def read_stacks(self) -> dict[int, WorkerStacks]:
        """Return the stacks of the workers that still run, by rank. A node that does not answer in time is left out.

        This also updates the `output` of this machine's ranks, which is otherwise known only after an exit.
        """
        asked = 0
        for wire, _ in self._nodes.copy().values():
            with contextlib.suppress(OSError):
                wire.send(SendStacks())
                asked += 1
        stacks = stacks_by_rank(self._processes)
        for process in self._processes:
            self.ranks[process.rank].output = process.output
        with contextlib.suppress(queue.Empty):
            for _ in range(asked):
                stacks |= self._node_stacks.get(timeout=_NODE_STACKS_SECONDS).by_rank
        return stacks

    def stop(self, shutdown: Shutdown | None = None) -> None:
        """Kill every rank, and wait until this machine's ranks have released their cards.

        Other nodes exit if `shutdown` is given. Otherwise they join the next group.
        """
        with self._lock:
            self._stopped = True
            self._set_ended()
            for process in self._processes:
                process.kill()
            for outbox in self._outboxes:
                outbox.put(None)
            if shutdown:
                for wire, _ in self._nodes.values():
                    with contextlib.suppress(OSError):
                        wire.send(shutdown)
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        deadline = time.perf_counter() + _EXIT_SECONDS
        exited = [process.wait(deadline - time.perf_counter()) for process in self._processes]
        if not all(exited):
            log.error("A worker is stuck in the driver and cannot be killed. Its card may need a reboot.")

    def _handshake(self, connection: socket.socket) -> None:
        """Read a connection's first message, and serve the connection if it is from one of our ranks or nodes."""
        incoming = FromWorker | Join | Exited | NodeStacks
        with contextlib.suppress(OSError), contextlib.closing(Wire(connection, incoming)) as wire:
            connection.settimeout(cluster.GREETING_SECONDS)
            greeting = wire.receive(cluster.GREETING_BYTES)
            connection.settimeout(None)
            if isinstance(greeting, Hello):
                if hmac.compare_digest(greeting.secret.encode(), self._secret.encode()) and self._register(connection):
                    self._serve_rank(wire, self.ranks[greeting.rank])
            elif isinstance(greeting, Join) and cluster.welcome(wire, greeting, self._deployment.settings):
                self._serve_node(wire, greeting)

    def _register(self, connection: socket.socket) -> bool:
        """Record a connection so that `stop` closes it. Returns False if the group has already stopped."""
        with self._lock:
            self._connections.append(connection)
            return not self._stopped

    def _serve_rank(self, wire: Wire, status: RankStatus) -> None:
        """Send a rank its assignment, and handle its messages until it fails or its connection closes."""
        deployment = self._deployment
        if node := deployment.placements[status.rank].node:
            deployment = replace(deployment, folder=self._nodes[node][1])
        try:
            wire.send(Assignment(deployment, self._disabled))
            _in_background(functools.partial(_send_outbox, self._outboxes[status.rank], wire))
            while not isinstance(message := wire.receive(), Failure):
                if isinstance(message, StepOutput):
                    self._take_output(status, message)
                elif isinstance(message, DiskResult):
                    self._on_result(self, message)
                elif isinstance(message, Publish):
                    self.send(message)
                elif isinstance(message, Progress):
                    status.progress = message
                    self.progress_made.set()
                elif isinstance(message, Ready):
                    status.ready = message
                    self.progress_made.set()
            status.failure = message
        finally:
            self._mark_failed(status)

    def _take_output(self, status: RankStatus, output: StepOutput) -> None:
        """Pass a step's output on, once every rank of the last stage has sent the same output.

        Each of those ranks samples and drafts for itself. If they disagree, their states differ, and the group ends.
        """
        with self._lock:
            self._outputs[status.rank].append(output)
            if self._disagreement or not all(self._outputs.values()):
                return
            outputs = {rank: waiting.popleft() for rank, waiting in self._outputs.items()}
            if self._plans_in_flight:
                self._finished_plan = self._plans_in_flight.popleft()
            self._disagreement = disagreement(outputs)
            if self._disagreement:
                self._set_ended()
            else:
                self._on_result(self, outputs[min(outputs)])

    def _serve_node(self, wire: Wire, join: Join) -> None:
        """Tell another node to start its ranks, and record the exits and stacks that it reports."""
        with self._lock:
            if join.node in self._nodes or not self._register(wire.connection):
                return
            self._nodes[join.node] = (wire, join.folder)
        ranks = [placement.shard.rank for placement in self._deployment.placements if placement.node == join.node]
        try:
            cluster.keep_alive(wire.connection)
            wire.send(StartWorkers(self._deployment, self._secret))
            self.progress_made.set()
            while True:
                message = wire.receive()
                if isinstance(message, NodeStacks):
                    self._node_stacks.put(message)
                elif isinstance(message, Exited) and message.rank in ranks:
                    self._exited(message.rank, message.code, message.output)
                else:
                    return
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
                self._set_ended()

    def _set_ended(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)
        self.progress_made.set()


def _send_outbox(outbox: "queue.SimpleQueue[bytes | None]", wire: Wire) -> None:
    with contextlib.suppress(OSError):  # The receiving thread reports a broken connection.
        while (data := outbox.get()) is not None:
            wire.send(data)


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="tandem-workers", daemon=True).start()
