"""Connects the front end with the other machines.

A node connects to the master's port and says Join. The master hangs up if it only wanted the cards, or sends
StartWorkers. The node's workers then live exactly as long as that connection; once it closes, the node connects again.
"""

import contextlib
import logging
import socket
import sys
import time

import psutil
from msgspec import Struct

from tandem import __version__
from tandem.contracts.deployment import Deployment, DeviceInfo
from tandem.errors import TandemError
from tandem.host.stacks import WorkerStacks
from tandem.host.wire import Wire
from tandem.settings import EngineSettings

log = logging.getLogger("tandem")

MEETING_SECONDS = 600.0
"""How long machines wait for each other at the first start."""
GREETING_BYTES = 65_536
GREETING_SECONDS = 10.0


class Join(Struct, frozen=True, tag=True):
    """A node's first message to the master: who the node is, and what it has."""

    node: int
    nodes: int
    version: str
    cards: list[DeviceInfo]
    folder: str
    """The node's own copy of the model."""


class Exited(Struct, frozen=True, tag=True):
    """Tells the master that one of the node's workers has ended."""

    rank: int
    code: int
    output: str


class SendStacks(Struct, frozen=True, tag=True):
    """The master's request for the stacks of a node's workers, after a fault."""


class NodeStacks(Struct, frozen=True, tag=True):
    """A node's answer to `SendStacks`."""

    by_rank: dict[int, WorkerStacks]


class StartWorkers(Struct, frozen=True, tag=True):
    """Tells a node to start its workers, which identify themselves with `secret`."""

    deployment: Deployment
    secret: str


class Shutdown(Struct, frozen=True, tag=True):
    """The server has stopped, or will not have this node."""

    error: str = ""


def listen(settings: EngineSettings) -> socket.socket:
    address = (settings.master_addr, settings.master_port) if settings.nnodes > 1 else ("127.0.0.1", 0)
    try:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        return socket.create_server(address, family=family)
    except OSError as error:
        raise TandemError(
            f"Cannot listen on {address[0]}:{address[1]} ({error.strerror}). "
            "--master-addr must be an address of the machine with --node-rank 0, and --master-port a free port."
        ) from None


def remote_cards(settings: EngineSettings) -> list[list[DeviceInfo]]:
    """Wait for nodes 1, 2, ... and return their cards."""
    cards: dict[int, list[DeviceInfo]] = {}
    deadline = time.perf_counter() + MEETING_SECONDS
    log.info("Waiting for %d more node(s) on %s:%d", settings.nnodes - 1, settings.master_addr, settings.master_port)
    with listen(settings) as listener:
        listener.settimeout(1)  # Windows delivers no Ctrl-C during accept().
        while missing := [node for node in range(1, settings.nnodes) if node not in cards]:
            if time.perf_counter() > deadline:
                raise TandemError(f"Node {missing[0]} did not connect. Start it with --node-rank {missing[0]}.")
            with contextlib.suppress(OSError), contextlib.closing(Wire(listener.accept()[0], Join)) as wire:
                wire.connection.settimeout(GREETING_SECONDS)
                join = wire.receive(GREETING_BYTES)
                if welcome(wire, join, settings):
                    cards[join.node] = join.cards
    return [cards[node] for node in sorted(cards)]


def welcome(wire: Wire, join: Join, settings: EngineSettings) -> bool:
    """Return whether a node belongs to this server. A node that does not is told why."""
    if join.version != __version__:
        error = (
            f"The master runs Tandem {__version__}, and node {join.node} runs {join.version}. "
            "Install the same version, from the same commit, on every machine."
        )
    elif join.nodes != settings.nnodes or not 0 < join.node < settings.nnodes:
        error = f"The master has --nnodes {settings.nnodes}. Give every node the same, and a --node-rank below it."
    else:
        return True
    log.warning("Refused node %d: %s", join.node, error)
    wire.send(Shutdown(error))
    return False


def keep_alive(connection: socket.socket) -> None:
    """Have the system notice a cut link within about 20 seconds, even while nothing is being said."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 3), ("TCP_KEEPCNT", 5), ("TCP_USER_TIMEOUT", 20_000)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def interface_variables(own_address: str) -> dict[str, str]:
    """Points gloo and NCCL at the interface with this address. Alone they trust the host name, often loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if sys.platform != "win32" and any(entry.address == own_address for entry in addresses):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    return {}
