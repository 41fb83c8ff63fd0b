"""One rank in this process, driven by hand-made plans."""

import mmap
from unittest.mock import patch

import torch
from msgspec.structs import replace

from tandem.contracts.deployment import Deployment, Transports
from tandem.contracts.messages import Assignment, Ready
from tandem.contracts.request import Sampling
from tandem.contracts.step import Admission, PageTableUpdate, StepPlan, pages_for
from tandem.device.links import connect
from tandem.device.parallel import ParallelGroups
from tandem.host.mailbox import Mailbox
from tandem.placement import prepare
from tandem.placement.link_choice import unprobed
from tandem.settings import EngineSettings
from tandem.worker.model_runner import ModelRunner
from tandem.worker.startup import start_rank

_FAR_AHEAD = 2**30


class NoExchange:
    """Leaves out the link and nothing else: the rank still adds up its own partials for it."""

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return x[None]

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        return x.expand(2, *x.shape)

    def check(self) -> None:
        pass


class _Echo:
    """A store in which the absent peer always says what this rank said."""

    def put(self, key: str, text: str) -> None:
        self._last = text

    def get(self, key: str) -> str:
        return self._last


class _PromptMailbox(Mailbox):
    """Its peer has always published already, and sends zeros."""

    def publish_and_wait(self, nbytes: int) -> None:
        self._sizes[:, 1] = nbytes
        self.counters.set(1, self.count + 1)
        super().publish_and_wait(nbytes)


def prepare_unprobed(settings: EngineSettings) -> Deployment:
    with patch.object(prepare, "choose_link", lambda settings, *_: unprobed(settings, "")):
        return prepare.prepare(settings)


def lone_rank(deployment: Deployment) -> ModelRunner:
    """Rank 0 of the deployment, with its peers left out."""

    def alone(self: connect.Connector, *_: object) -> ParallelGroups:
        return ParallelGroups(self.shard, self.accelerator, link=NoExchange() if self.shard.tp_size > 1 else None)

    with patch.object(connect.Connector, "connect", alone):
        return start_rank(Assignment(deployment), 0, _Echo(), "", lambda _: None)[0]


def rank_with_prompt_peer(deployment: Deployment) -> ModelRunner:
    """Start rank 0 of two on the polling link, with a stand-in peer."""
    return started_with_prompt_peer(deployment, Transports("shm-polling", "shm"))[0]


def started_with_prompt_peer(deployment: Deployment, transports: Transports) -> tuple[ModelRunner, Ready]:
    """Start rank 0 of two on a real link, whose other end answers at once. Every transfer takes place."""
    polling_link = connect.Connector._polling_link

    def answered(*arguments: object) -> object:
        link = polling_link(*arguments)
        link.buffers.flags[1] = _FAR_AHEAD
        return link

    with (
        patch.object(connect, "Mailbox", _PromptMailbox),
        patch.object(connect, "share", lambda _, size: mmap.mmap(-1, -(-size // 2**16) * 2**16)),
        patch.object(connect.Connector, "_polling_link", answered),
    ):
        assignment = Assignment(replace(deployment, transports=transports))
        runner, ready = start_rank(assignment, 0, _Echo(), "", lambda _: None)
    if failed := [check for check in ready.checks if not check.passed]:
        raise RuntimeError(f"the rank did not start cleanly: {failed}")
    return runner, ready


def admit(runner: ModelRunner, slot: int, prompt_length: int, max_len: int, sampling: Sampling) -> None:
    pages = pages_for(max_len)
    table = PageTableUpdate(slot, 0, list(range(slot * pages, (slot + 1) * pages)))
    runner.step(
        StepPlan(0, admissions=[Admission(slot, sampling, prompt_length, max_len)], page_table_updates=[table])
    )()
