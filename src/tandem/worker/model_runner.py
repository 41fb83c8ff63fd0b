"""One rank, built and ready to carry out plans."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tandem.contracts.deployment import Deployment
from tandem.contracts.step import SeqOutput, StepOutput, StepPlan
from tandem.device.accelerator import Accelerator
from tandem.device.parallel import Mesh
from tandem.kernels.gemm import REFERENCE_PRODUCT
from tandem.kernels.matrix import Matrix
from tandem.model.context import Parts
from tandem.model.transformer import Network
from tandem.model.vision import VisionTower
from tandem.model.weights import RankWeights
from tandem.worker.cache_transfer import Snapshots
from tandem.worker.checksum import WeightAudit, tensors_in
from tandem.worker.decode import Decoder
from tandem.worker.prefill import Prefill
from tandem.worker.state import State

Delivery = Callable[[], StepOutput | None]


class Rank:
    def __init__(
        self, deployment: Deployment, parts: Parts, weights: RankWeights, mesh: Mesh, accelerator: Accelerator
    ) -> None:
        self.shard = parts.shard
        self.accelerator = accelerator
        self._mesh = mesh
        self.audit = WeightAudit(weights, accelerator)
        self.state = State(deployment, parts.shard, weights, accelerator)
        self.snapshots = Snapshots(deployment.capacity, self.state, parts.operations, accelerator)
        self.network = Network(parts, weights, self.state.memories, accelerator.device)
        self.prefill = Prefill(self.network, _tower(parts, weights), self.state, accelerator)
        self.decoder = Decoder(self.network, self.state, deployment.capacity, accelerator)

    @property
    def allocated_bytes(self) -> int:
        """Weights and pools."""
        head = self.decoder.draft_head
        draft_bytes = sum(tensor.nbytes for tensor in tensors_in(head.matrix)) if head else 0
        return self.audit.weight_bytes + draft_bytes + self.state.allocated_bytes + self.snapshots.allocated_bytes

    def step(self, plan: StepPlan) -> Delivery:
        """Queue the plan's work without waiting for the device.

        The result waits for it, then sends to the next stage or gives the step's result. Calling those in order on
        another thread lets the next plan start meanwhile.
        """
        for copy in plan.cache_copies:
            self.snapshots.carry_out(copy)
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
        check = self.audit.begin() if plan.audit else None
        return partial(self._deliver, plan.step, self.accelerator.mark(), check, out)

    def _decode(self, plan: StepPlan) -> Tensor | Callable[[], list[SeqOutput]]:
        batch = self.decoder.load(plan.decodes)
        if not self.shard.is_first:
            self._mesh.receive(batch.incoming)
        self.decoder.run(batch, plan.depth)
        return self.decoder.outputs(batch, plan.decodes, plan.depth) if self.shard.is_last else batch.outgoing

    def _receive(self, shape: tuple[int, ...]) -> Tensor | None:
        if self.shard.is_first:
            return None
        message = torch.empty(shape, dtype=torch.float32, device=self.accelerator.device)
        self._mesh.receive(message)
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
            self._mesh.send(out)
        elif self.shard.is_last and self.shard.tp_rank == 0:
            return StepOutput(step, out())
        return None


def _tower(parts: Parts, weights: RankWeights) -> VisionTower | None:
    if weights.vision is None or parts.config.vision is None:
        return None

    def product(x: Tensor, matrix: Matrix) -> Tensor:
        bound = REFERENCE_PRODUCT.bind(matrix, x.dtype)
        assert bound is not None
        return bound.run(x)[0]

    return VisionTower(parts.config.vision, weights.vision, product, lambda x: parts.mesh.reduce(x[None])[0])
