"""Runs the process of one rank: `python -m tandem.worker HOST PORT RANK`.

The process has three threads, and the disk cache adds one for reads and one for writes:

- The listener receives messages. It exits the process when the connection closes, even if other threads hang.
- The main thread queues each plan's work on the card. On Windows no other thread submits any (see `main_thread.py`).
- The result thread waits for that work, and sends the output to the front end.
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

from msgspec.structs import replace

from tandem.contracts.disk_cache import DiskJob
from tandem.contracts.messages import SECRET_VARIABLE, Failure, Hello, Publish, ToWorker
from tandem.contracts.step import StepMasks
from tandem.errors import TandemError
from tandem.host.commit_limit import WHERE_TO_SET
from tandem.host.rendezvous import RelayedStore
from tandem.host.wire import Wire
from tandem.version import source_hash
from tandem.worker.main_thread import ON_WINDOWS, Deliveries, Inbox


def main(host: str, port: str, index: str) -> None:
    wire = Wire(socket.create_connection((host, int(port))), ToWorker)
    wire.send(Hello(int(index), os.environ.pop(SECRET_VARIABLE, "")))
    inbox = Inbox()
    masks: queue.SimpleQueue[StepMasks] = queue.SimpleQueue()
    store = RelayedStore(wire.send)
    routes: dict[type, Callable[[Any], None]] = {Publish: store.receive, StepMasks: masks.put}
    threading.Thread(target=_listen, args=(wire, inbox, routes), daemon=True).start()
    _run_or_exit(wire, lambda: _serve(wire, inbox, masks, store, int(index)))


def _listen(wire: Wire, inbox: Inbox, routes: dict[type, Callable[[Any], None]]) -> NoReturn:
    """Pass each message to the route for its type, or else to the main thread's inbox."""
    with contextlib.suppress(OSError):
        while True:
            message = wire.receive()
            handle = routes.get(type(message), inbox.put)
            handle(message)
    os._exit(0)


def _serve(wire: Wire, inbox: Inbox, masks: queue.SimpleQueue, store: RelayedStore, index: int) -> None:
    """Start the rank, and then run plans and disk jobs in the order in which they arrive."""
    import torch  # Imported late, so that the slow import does not delay Hello.

    from tandem.worker.disk_transfer import DiskTransfer, Pools
    from tandem.worker.startup import start_rank

    assignment = inbox.get()
    runner, ready = start_rank(assignment, index, store, wire.connection.getsockname()[0], wire.send)
    runner.masks = masks
    if ON_WINDOWS:
        inbox.keep_alive = runner.accelerator.run_tiny_kernel
    step_results = _start_result_thread(wire)
    if assignment.deployment.settings.disk_cache:
        on_card = Pools(list(runner.state.pages.values()), list(runner.state.snapshots.values()))
        on_host = Pools([runner.cache_transfer.host_pages], runner.cache_transfer.host_snapshots)
        disk = DiskTransfer(on_card, on_host, index, runner.accelerator, inbox if ON_WINDOWS else None)
        reads, writes = _start_result_thread(wire), _start_result_thread(wire)
    # Switch threads often, so that a result is sent even while the main thread is launching a prefill. Windows waits
    # in whole milliseconds, and spins when asked for less.
    sys.setswitchinterval(0.001 if sys.platform == "win32" else 0.0005)
    wire.send(replace(ready, source_hash=source_hash()))
    with torch.inference_mode():
        while True:
            message = inbox.get()
            if not isinstance(message, DiskJob):
                step_results.put(runner.step(message))
            elif message.write:
                writes.put(disk.begin(message))
            else:
                reads.put(disk.begin(message))


def _start_result_thread(wire: Wire) -> Deliveries:
    """Start a thread that calls the functions that it is given, and sends their results to the front end."""
    deliveries = Deliveries(wire.send)
    threading.Thread(target=_run_or_exit, args=(wire, deliveries.run_forever), daemon=True).start()
    return deliveries


def _run_or_exit(wire: Wire, work: Callable[[], None]) -> NoReturn:
    """Run `work`. If it raises, report the error to the front end and exit the process.

    The exit skips Python's clean-up, which could hang on a failed card or link.
    """
    try:
        work()
    except BaseException as error:
        if isinstance(error, TandemError):
            failure = Failure(str(error), permanent=True)
        else:
            traceback.print_exc()
            message = f"{type(error).__name__}: {error}"
            if "OutOfMemory" in repr(type(error)):
                message += " Lower --gpu-memory-utilization or --max-num-batched-tokens."
                if ON_WINDOWS:
                    message += f" VRAM also needs room in the page file, so a larger one may help ({WHERE_TO_SET})."
            failure = Failure(message)
        with contextlib.suppress(OSError):
            wire.send(failure)
    sys.stderr.flush()
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
