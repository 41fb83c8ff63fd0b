"""All tensor-parallel ranks of one stage in this process, each on its own thread while it works."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import torch

from tandem.contracts.messages import Assignment
from tandem.device.links.connect import Connector
from tandem.device.parallel import ParallelGroups
from tandem.worker.startup import start_rank


class _Peer:
    """One rank's link and rendezvous."""

    def __init__(self, rank, values, barrier):
        self._rank, self._values, self._barrier = rank, values, barrier

    def all_gather(self, value):
        self._values[self._rank] = value
        self._barrier.wait()
        gathered = torch.stack(self._values) if isinstance(value, torch.Tensor) else list(self._values)
        self._barrier.wait()
        return gathered

    all_reduce = all_gather

    def check(self):
        pass


class ThreadedRanks:
    """Stands in for one `ModelRunner`. Every step runs on all ranks, whose outputs must be equal."""

    def __init__(self, deployment):
        count = deployment.tp_size
        values, self._barrier = [None] * count, threading.Barrier(count)

        def connect(connector, _):
            peer = _Peer(connector.shard.tp_rank, values, self._barrier)
            return ParallelGroups(connector.shard, connector.accelerator, stage=peer, link=peer)

        def start(index):
            return start_rank(Assignment(deployment), index, None, "", lambda _: None)[0]

        with patch.object(Connector, "connect", connect):
            self.runners = self._on_all(start, range(count))
        self.drafter = self.runners[0].drafter

    def step(self, plan):
        first, *others = self._on_all(lambda runner: runner.step(plan)(), self.runners)
        assert all(other == first for other in others)
        return lambda: first

    def _on_all(self, work, arguments):
        @torch.inference_mode()
        def run(argument):
            try:
                return work(argument)
            except Exception:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(self._barrier.parties) as pool:
            return list(pool.map(run, arguments))
