"""What a worker does on Windows: one thread submits to the card, and an idle card is kept in use."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

from tandem.worker import main_thread
from tandem.worker.main_thread import Deliveries, Inbox
from tests.support.models.checkpoints import oracle, write_checkpoint
from tests.support.planting import plant
from tests.support.served import Client, ids
from tests.support.server import serve
from tests.support.waiting import until

AS_ON_WINDOWS = """
import threading
from tandem.device.accelerator import Accelerator
from tandem.worker import main_thread

main_thread.ON_WINDOWS, main_thread.KEEP_ALIVE_SECONDS = True, 0.05

def watch(name):
    original = getattr(Accelerator, name)
    def watched(self):
        with open({log!r}, "a") as log:
            print(name, threading.current_thread().name, file=log)
        return original(self)
    setattr(Accelerator, name, watched)

watch("run_tiny_kernel"), watch("record_event")
"""


def test_an_idle_worker_keeps_its_card_in_use_and_the_server_still_sleeps_and_stays_asleep(tmp_path):
    folder, log = write_checkpoint(tmp_path / "model"), tmp_path / "submissions"
    flags = ("--idle-timeout", 2, "--disk-cache", tmp_path / "disk", "--enable-sleep-mode")
    with serve(folder, *flags, env=plant(tmp_path, AS_ON_WINDOWS.format(log=str(log)))) as server:
        client = Client(server, oracle(folder))
        client.ask(ids(200))
        after_the_request = log.read_text()
        until(lambda: client.http.get("/is_sleeping").json()["is_sleeping"])
        until(lambda: client.status()["replicas"][0]["state"] == "sleeping")
        asleep = log.read_text()
        time.sleep(0.3)
        assert log.read_text() == asleep and client.status()["replicas"][0]["state"] == "sleeping"
    assert asleep.removeprefix(after_the_request).count("run_tiny_kernel") > 3
    assert list((tmp_path / "disk").rglob("*.kv.0"))
    assert {line.split(maxsplit=1)[1] for line in asleep.splitlines()} == {"MainThread"}


def test_messages_keep_their_order_and_need_no_keep_alive():
    inbox, kernels = Inbox(), []
    inbox.keep_alive = lambda: kernels.append(1)
    for number in range(3):
        inbox.put(number)
    assert [inbox.get() for _ in range(3)] == [0, 1, 2] and not kernels


def test_a_read_gets_several_turns_after_a_long_step_but_does_not_starve_the_next(monkeypatch):
    monkeypatch.setattr(main_thread, "_URGENT_SHARE", 2.0)
    inbox, turns, stop = Inbox(), [], threading.Event()

    def read_without_end():
        while not stop.is_set():
            turns.append(inbox.call(threading.current_thread, urgent=True))
        inbox.put("stopped")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(read_without_end)
        inbox.put("plan")
        until(lambda: inbox._queue.qsize() == 2)
        time.sleep(0.1)  # The step.
        assert inbox.get() == "plan"
        served = list(turns)
        stop.set()
        assert inbox.get() == "stopped"
    assert len(served) > 3 and set(served) == {threading.current_thread()}


def test_a_steps_tensors_are_freed_by_the_thread_that_queued_the_step():
    class Pinned:
        pass

    sent, freed_on = [], []
    deliveries = Deliveries(sent.append)
    threading.Thread(target=deliveries.run_forever, daemon=True).start()
    for step in range(1, 4):
        tensor = Pinned()
        weakref.finalize(tensor, lambda: freed_on.append(threading.current_thread()))
        deliveries.put(lambda tensor=tensor, step=step: step)
        del tensor
        until(lambda step=step: len(sent) == step)
    assert sent == [1, 2, 3] and len(freed_on) >= 2 and set(freed_on) == {threading.current_thread()}
