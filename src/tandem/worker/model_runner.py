"""One rank, built and ready to carry out plans."""

from collections.abc import Callable
from queue import SimpleQueue

import torch
from torch import Tensor

from tandem.contracts.deployment import Deployment
from tandem.contracts.pools import PoolLayout
from tandem.contracts.step import SeqOutput, StepMasks, StepOutput, StepPlan
from tandem.device.accelerator import Accelerator
from tandem.device.parallel import ParallelGroups
from tandem.kernels.gemm import reference_gemm
from tandem.model.context import LayerContext
from tandem.model.transformer import Transformer
from tandem.model.vision import VisionTower
from tandem.model.weights import RankWeights
from tandem.worker.cache_transfer import CacheTransfer
from tandem.worker.checksum import WeightChecksum
from tandem.worker.decode import DecodeRunner
from tandem.worker.prefill import PrefillRunner
from tandem.worker.spec.dflash import DFlashDrafter
from tandem.worker.spec.drafter import Drafter
from tandem.worker.spec.mtp import MtpDrafter
from tandem.worker.state import State

Delivery = Callable[[], StepOutput | None]


class ModelRunner:
    def __init__(
        self,
        deployment: Deployment,
        context: LayerContext,
        draft_context: LayerContext | None,
        weights: RankWeights,
        groups: ParallelGroups,
        accelerator: Accelerator,
    ) -> None:
        capacity = deployment.capacity
        layout = PoolLayout(deployment.config, deployment.settings, context.shard, deployment.dtype)
        self.shard = context.shard
        self.accelerator = accelerator
        self.masks: SimpleQueue[StepMasks] = SimpleQueue()
        """For the plans whose masks follow them, in order."""
        self._groups = groups
        self.checksum = WeightChecksum(weights, accelerator)
        self.state = State(layout, capacity, weights, accelerator)
        self.cache_transfer = CacheTransfer(capacity, self.state, context.ops, accelerator)
        self.model = Transformer(context, weights, self.state.layer_states, accelerator.device)
        self.drafter: Drafter | None = None
        if weights.dflash and draft_context:
            self.drafter = DFlashDrafter(self.model, draft_context, weights.dflash, self.state, capacity, accelerator)
        elif weights.mtp:
            self.drafter = MtpDrafter(self.model, weights.mtp, self.state, capacity, accelerator)
        tower = _tower(context, weights)
        self.prefill = PrefillRunner(self.model, tower, self.drafter, self.state, accelerator)
        self.decode = DecodeRunner(self.model, self.drafter, self.state, capacity, accelerator)

    @property
    def allocated_bytes(self) -> int:
        """Weights and pools."""
        drafter = self.drafter.allocated_bytes if self.drafter else 0
        return self.checksum.weight_bytes + drafter + self.state.allocated_bytes

    def step(self, plan: StepPlan) -> Delivery:
        """Queue the plan's work without waiting for the device.

        The result waits for it, then sends to the next stage or gives the step's output. Calling those in order on
        another thread lets the next plan start meanwhile.
        """
        self._update_state(plan)
        if plan.chunks:
            finish = self._prefill(plan)
        elif plan.decodes:
            finish = self._decode(plan)
        else:
            finish = self._reply(plan, lambda: [])
        check_weights = self.checksum.begin() if plan.verify_weights else None
        wait = self.accelerator.record_event()

        def deliver() -> StepOutput | None:
            wait()
            self._groups.check()
            if check_weights:
                check_weights()
            return finish()

        return deliver

    def _update_state(self, plan: StepPlan) -> None:
        for copy in plan.cache_copies:
            self.cache_transfer.run(copy)
        for admission in plan.admissions:
            self.state.admit(admission)
            self.prefill.forget(admission.slot)
        self.state.map_pages(plan.page_table_updates)
        if plan.draft_vocab and self.drafter:
            self.drafter.update_vocab(plan.draft_vocab)

    def _prefill(self, plan: StepPlan) -> Delivery:
        message = None
        if not self.shard.is_first:
            shape = self.prefill.message_shape(plan.chunks)
            message = torch.empty(shape, dtype=torch.float32, device=self.accelerator.device)
            self._groups.receive(message)
        hidden = self.prefill.run(plan.chunks, message)
        if not self.shard.is_last:
            return self._send(hidden)
        return self._reply(plan, self.prefill.outputs(plan.chunks, hidden))

    def _decode(self, plan: StepPlan) -> Delivery:
        batch = self.decode.load(plan.decodes)
        if not self.shard.is_first:
            self._groups.receive(batch.recv_hidden)
            if self.model.received_taps:
                self._groups.receive(batch.taps[: self.model.received_taps])
        self.decode.forward(batch)
        if not self.shard.is_last:
            return self._send(batch.hidden_out, *[batch.taps] * bool(self.model.taps))
        if plan.masks_follow:  # the device is busy with the layers meanwhile
            batch.load_masks(plan.decodes, self.masks.get().masks)
        self.decode.sample(batch, plan.depth)
        return self._reply(plan, self.decode.outputs(batch, plan.decodes, plan.depth))

    def _send(self, *tensors: Tensor) -> Delivery:
        on_host = [self.accelerator.download(tensor) for tensor in tensors]

        def send() -> None:
            for tensor in on_host:
                self._groups.send(tensor)

        return send

    def _reply(self, plan: StepPlan, read_outputs: Callable[[], list[SeqOutput]]) -> Delivery:
        if self.shard.is_last:
            return lambda: StepOutput(plan.step, read_outputs())
        return lambda: None


def _tower(context: LayerContext, weights: RankWeights) -> VisionTower | None:
    if weights.vision is None or context.config.vision is None:
        return None
    return VisionTower(
        context.config.vision,
        weights.vision,
        gemm=lambda x, matrix: reference_gemm(matrix).run(x)[0],
        all_reduce=lambda x: context.groups.all_reduce(x).sum(0),
    )
