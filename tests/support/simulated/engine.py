"""For tests of the live engine over real processes and sockets, with simulated ranks inside them."""

import asyncio
import contextlib
import threading

import psutil

from tandem.contracts.deployment import Deployment, DeviceInfo, Placement
from tandem.contracts.model_config import ModelConfig, RopeConfig
from tandem.contracts.shard import Range, Shard
from tandem.settings import EngineSettings
from tests.support.simulated.rank import VOCAB, capacity
from tests.support.simulated.scheduler import expected, produced


def deployment(stages=2, tp=1, pools=None, **settings):
    rope = RopeConfig((1.0,), (0,))
    config = ModelConfig("qwen3_5", ("attention",) * stages, VOCAB, 8, 8, 1, 1, 8, True, 0, rope, 999, False, True, ())
    placements = tuple(
        Placement(
            Shard(stage, stages, tp_rank, tp, Range(stage, stage + 1), *[Range(0, 1)] * 6, True, False),
            DeviceInfo("cpu", "CPU", 1),
        )
        for stage in range(stages)
        for tp_rank in range(tp)
    )
    return Deployment(EngineSettings("m", **settings), "m", config, "float32", capacity(**pools or {}), placements, "")


def worker_processes():
    """Return this process's living workers. Any child may end while it is looked at."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "tandem.worker" in child.cmdline():
                found.append(child)
    return found


def workers(engine, replica=0):
    return [psutil.Process(rank["pid"]) for rank in engine.status()["ranks"] if rank["replica"] == replica]


def hold_engine_to_reader(loop):
    """Make the engine's thread wait while the reader on `loop` is two steps behind.

    A simulated answer takes a tenth of a second. Without this wait, the answer could end before a delayed reader had
    caused the fault that a test is about. The wait has a limit, because a reader may itself wait for the engine.
    """
    call_soon, room = loop.call_soon_threadsafe, threading.Semaphore(2)

    def call_when_there_is_room(callback, *arguments):
        room.acquire(timeout=2)
        call_soon(callback, *arguments)
        call_soon(room.release)

    loop.call_soon_threadsafe = call_when_there_is_room


def ask(engine, *requests, on_update=None):
    """Return each request's updates. `on_update` is called after each update, with that request's updates so far."""

    async def read(generation):
        updates = []
        async for update in generation:
            updates.append(update)
            if on_update:
                on_update(updates)
        return updates

    async def together():
        if on_update:
            hold_engine_to_reader(asyncio.get_running_loop())
        return await asyncio.gather(*[read(engine.submit(one)) for one in requests])

    return asyncio.run(together())


def assert_right(engine, *requests, **options):
    answers = ask(engine, *requests, **options)
    assert [produced(updates) for updates in answers] == [expected(one) for one in requests]
