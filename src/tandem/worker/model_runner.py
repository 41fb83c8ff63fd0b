"""One rank, built and ready to carry out plans."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tandem.contracts.deployment import Deployment
from tandem.contracts.step import SeqOutput, StepOutput, StepPlan
from tandem.device.accelerator import Accelerator
from tandem.device.parallel import ParallelGroups
from tandem.kernels.gemm import REFERENCE_GEMM
from tandem.kernels.matrix import Matrix
from tandem.model.context import LayerContext
from tandem.model.transformer import Transformer
from tandem.model.vision import VisionTower
from tandem.model.weights import RankWeights
from tandem.worker.cache_transfer import CacheTransfer
from tandem.worker.checksum import WeightChecksum, tensors_in
from tandem.worker.decode import DecodeRunner
from tandem.worker.prefill import PrefillRunner
from tandem.worker.state import State

Delivery = Callable[[], StepOutput | None]


class ModelRunner:
    def __init__(
        self,
        deployment: Deployment,
        context: LayerContext,
        weights: RankWeights,
        groups: ParallelGroups,
        accelerator: Accelerator,
    ) -> None:
        self.shard = context.shard
        self.accelerator = accelerator
        self._groups = groups
        self.checksum = WeightChecksum(weights, accelerator)
        self.state = State(deployment, context.shard, weights, accelerator)
        self.cache_transfer = CacheTransfer(deployment.capacity, self.state, context.ops, accelerator)
        self.model = Transformer(context, weights, self.state.layer_states, accelerator.device)
        self.prefill = PrefillRunner(self.model, _tower(context, weights), self.state, accelerator)
        self.decoder = DecodeRunner(self.model, self.state, deployment.capacity, accelerator)

    @property
    def allocated_bytes(self) -> int:
        """Weights and pools."""
        head = self.decoder.draft_head
        draft_bytes = sum(tensor.nbytes for tensor in tensors_in(head.matrix)) if head else 0
        return (
            self.checksum.weight_bytes + draft_bytes + self.state.allocated_bytes + self.cache_transfer.allocated_bytes
        )

    def step(self, plan: StepPlan) -> Delivery:
        """Queue the plan's work without waiting for the device.

        The result waits for it, then sends to the next stage or gives the step's result. Calling those in order on
        another thread lets the next plan start meanwhile.
        """
        for copy in plan.cache_copies:
            self.cache_transfer.run(copy)
        for admission in plan.admissions:
            self.state.admit(admission)
            self.prefill.forget(admission.slot)
        self.state.map_pages(plan.page_table_updates)
        if plan.draft_vocab and self.decoder.draft_head:
            self.decoder.draft_head.replace(plan.draft_vocab)

        out: Tensor | Callable[[], list[SeqOutput]] = list
        if plan.chunks:
            out = self.prefill.run(plan.chunks, self._receive(self.prefill.message_shape(plan.chunks)))
        elif plan.decodes:
            out = self._decode(plan)
        if isinstance(out, Tensor):
            out = self.accelerator.download(out)
        check = self.checksum.begin() if plan.verify_weights else None
        return partial(self._deliver, plan.step, self.accelerator.record_event(), check, out)

    def _decode(self, plan: StepPlan) -> Tensor | Callable[[], list[SeqOutput]]:
        batch = self.decoder.load(plan.decodes)
        if not self.shard.is_first:
            self._groups.receive(batch.recv_hidden)
        self.decoder.run(batch, plan.depth)
        return self.decoder.outputs(batch, plan.decodes, plan.depth) if self.shard.is_last else batch.hidden_out

    def _receive(self, shape: tuple[int, ...]) -> Tensor | None:
        if self.shard.is_first:
            return None
        message = torch.empty(shape, dtype=torch.float32, device=self.accelerator.device)
        self._groups.receive(message)
        return message

    def _deliver(
        self,
        step: int,
        wait: Callable[[], None],
        check: Callable[[], None] | None,
        out: Tensor | Callable[[], list[SeqOutput]],
    ) -> StepOutput | None:
        wait()
        if check:
            check()
        if isinstance(out, Tensor):
            self._groups.send(out)
        elif self.shard.is_last and self.shard.tp_rank == 0:
            return StepOutput(step, out())
        return None


def _tower(context: LayerContext, weights: RankWeights) -> VisionTower | None:
    if weights.vision is None or context.config.vision is None:
        return None

    def gemm(x: Tensor, matrix: Matrix) -> Tensor:
        bound = REFERENCE_GEMM.bind(matrix, x.dtype)
        assert bound is not None
        return bound.run(x)[0]

    return VisionTower(context.config.vision, weights.vision, gemm, lambda x: context.groups.all_reduce(x[None])[0])
