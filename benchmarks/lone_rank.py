"""One rank in this process, driven by hand-made plans."""

import torch

from tandem.contracts.deployment import Deployment
from tandem.contracts.messages import Assignment, Rendezvous
from tandem.contracts.request import Sampling
from tandem.contracts.step import PAGE_TOKENS, Admission, PageTableUpdate, StepPlan
from tandem.device.parallel import ParallelGroups
from tandem.worker.model_runner import ModelRunner
from tandem.worker.startup import start_rank


class _NoExchange:
    """Leaves out the link and nothing else: the rank still adds up its own partial sums for it."""

    def all_reduce(self, tensor: torch.Tensor) -> None:
        pass

    def all_gather(self, out: torch.Tensor, part: torch.Tensor) -> None:
        out.copy_(part)


def lone_rank(deployment: Deployment) -> ModelRunner:
    """Rank 0 of the deployment, with its peers left out."""
    shard = deployment.placements[0].shard
    link = _NoExchange() if shard.tp_size > 1 else None
    assignment = Assignment(deployment, Rendezvous())
    return start_rank(assignment, 0, lambda _, capturer: ParallelGroups(shard, capturer, link, True), lambda _: None)[0]


def admit(rank: ModelRunner, slot: int, prompt_length: int, limit: int, sampling: Sampling) -> None:
    pages = -(-limit // PAGE_TOKENS)
    run = PageTableUpdate(slot, 0, list(range(slot * pages, (slot + 1) * pages)))
    rank.step(StepPlan(0, admissions=[Admission(slot, sampling, prompt_length, limit)], page_table_updates=[run]))()
