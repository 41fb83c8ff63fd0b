"""The process of one rank: `python -m tandem.worker HOST PORT RANK`.

Three threads. One listens, so that the process ends with its connection whatever the others are stuck in. The main
one queues each plan's work on the card. The third waits for that work and passes the result on. The disk
cache adds one for its reads and one for its writes.
"""

import contextlib
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from tandem.contracts.disk_cache import DiskJob
from tandem.contracts.messages import SECRET_VARIABLE, Failure, Hello, Publish, ToWorker
from tandem.contracts.step import StepMasks
from tandem.errors import TandemError
from tandem.host.rendezvous import RelayedStore
from tandem.host.wire import Wire


def main(host: str, port: str, index: str) -> None:
    wire = Wire(socket.create_connection((host, int(port))), ToWorker)
    wire.send(Hello(int(index), os.environ.pop(SECRET_VARIABLE, "")))
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    masks: queue.SimpleQueue[StepMasks] = queue.SimpleQueue()
    store = RelayedStore(wire.send)
    routes: dict[type, Callable[[Any], None]] = {Publish: store.receive, StepMasks: masks.put}
    threading.Thread(target=_listen, args=(wire, inbox, routes), daemon=True).start()
    _or_die(wire, lambda: _serve(wire, inbox, masks, store, int(index)))


def _listen(wire: Wire, inbox: queue.SimpleQueue, routes: dict[type, Callable[[Any], None]]) -> NoReturn:
    with contextlib.suppress(OSError):
        while True:
            message = wire.receive()
            routes.get(type(message), inbox.put)(message)
    os._exit(0)


def _serve(wire: Wire, inbox: queue.SimpleQueue, masks: queue.SimpleQueue, store: RelayedStore, index: int) -> None:
    import torch  # only now, so that Hello does not wait for it

    from tandem.worker.disk_transfer import DiskTransfer
    from tandem.worker.startup import start_rank

    assignment = inbox.get()
    runner, ready = start_rank(assignment, index, store, wire.connection.getsockname()[0], wire.send)
    runner.masks = masks
    deliveries = _courier(wire)
    if assignment.deployment.settings.disk_cache:
        disk = DiskTransfer(runner.state.pages, runner.state.snapshots, index, runner.accelerator)
        reads, writes = _courier(wire), _courier(wire)
    # A result must not wait for the main thread to finish launching a prefill. Windows waits in whole milliseconds,
    # and spins when asked for less.
    sys.setswitchinterval(0.001 if sys.platform == "win32" else 0.0005)
    wire.send(ready)
    with torch.inference_mode():
        while True:
            if isinstance(message := inbox.get(), DiskJob):
                (writes if message.write else reads).put(disk.begin(message))
            else:
                deliveries.put(runner.step(message))


def _courier(wire: Wire) -> "queue.SimpleQueue[Callable[[], Any]]":
    """A thread that calls what is put in the queue, in order, and sends the results to the front end."""
    calls: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()

    def deliver() -> None:
        while True:
            if result := calls.get()():
                wire.send(result)

    threading.Thread(target=_or_die, args=(wire, deliver), daemon=True).start()
    return calls


def _or_die(wire: Wire, work: Callable[[], None]) -> NoReturn:
    """Exits without clean-up, which could hang on a failed card or link."""
    try:
        work()
    except BaseException as error:
        if isinstance(error, TandemError):
            failure = Failure(str(error), permanent=True)
        else:
            traceback.print_exc()
            cure = " Lower --gpu-memory-utilization or --max-num-batched-tokens." * ("OutOfMemory" in repr(type(error)))
            failure = Failure(f"{type(error).__name__}: {error}{cure}")
        with contextlib.suppress(OSError):
            wire.send(failure)
    sys.stderr.flush()
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
