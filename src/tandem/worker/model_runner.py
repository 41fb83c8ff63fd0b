"""Carries out the scheduler's plans on one rank."""

from collections.abc import Callable
from queue import SimpleQueue

import torch
from torch import Tensor

from tandem.contracts.deployment import Deployment
from tandem.contracts.pools import PoolLayout
from tandem.contracts.step import SeqOutput, StepMasks, StepOutput, StepPlan
from tandem.device.accelerator import Accelerator
from tandem.device.parallel import ParallelGroups
from tandem.model.context import LayerContext
from tandem.model.screened_head import ScreenedHead
from tandem.model.transformer import Transformer
from tandem.model.weights import RankWeights
from tandem.worker.cache_transfer import CacheTransfer
from tandem.worker.checksum import WeightChecksum
from tandem.worker.spec.dflash import DFlashDrafter
from tandem.worker.spec.drafter import Drafter
from tandem.worker.spec.mtp import MtpDrafter
from tandem.worker.state import State
from tandem.worker.step.decode import DecodeRunner
from tandem.worker.step.images import ImageEmbedder
from tandem.worker.step.prefill import PrefillRunner

Delivery = Callable[[], StepOutput | None]
"""Finishes a step once the device has done its work: sends to the next stage, or returns the step's output."""


class ModelRunner:
    """One rank's model, pools and drafter. `step` queues a plan's work on the device."""

    def __init__(
        self,
        deployment: Deployment,
        context: LayerContext,
        draft_context: LayerContext | None,
        weights: RankWeights,
        screened_head: ScreenedHead | None,
        groups: ParallelGroups,
        accelerator: Accelerator,
    ) -> None:
        capacity = deployment.capacity
        layout = PoolLayout(deployment.config, deployment.settings, context.shard, deployment.dtype)
        self.shard = context.shard
        self.accelerator = accelerator
        self.masks: SimpleQueue[StepMasks] = SimpleQueue()
        """The grammar masks that follow their plans, in order."""
        self._groups = groups
        self.checksum = WeightChecksum(weights, accelerator)
        self.state = State(layout, capacity, weights, accelerator)
        self.cache_transfer = CacheTransfer(capacity, self.state, context.ops, accelerator)
        self.model = Transformer(context, weights, self.state.layer_states, accelerator.device)
        self.drafter: Drafter | None = None
        if weights.dflash and draft_context:
            self.drafter = DFlashDrafter(self.model, draft_context, weights, self.state, capacity, accelerator)
        elif weights.mtp:
            self.drafter = MtpDrafter(self.model, weights.mtp, self.state, capacity, accelerator)
        self.images = ImageEmbedder(context, weights, self.state, accelerator)
        self.prefill = PrefillRunner(self.model, self.images, self.drafter, self.state, accelerator)
        self.decode = DecodeRunner(self.model, screened_head, self.drafter, self.state, capacity, accelerator)

    @property
    def allocated_bytes(self) -> int:
        """Return the size of the weights and the pools."""
        drafter = self.drafter.allocated_bytes if self.drafter else 0
        return self.checksum.weight_bytes + drafter + self.state.allocated_bytes

    def step(self, plan: StepPlan) -> Delivery:
        """Queue the plan's work without waiting for the device.

        The returned function waits for the device and finishes the step. The worker calls these functions in order on
        another thread, so that the next plan can start meanwhile.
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
            self.images.forget(admission.slot)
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
            self._groups.receive(batch.hidden_in)
            if self.model.received_taps:
                self._groups.receive(batch.taps[: self.model.received_taps])
        self.decode.forward(batch)
        if not self.shard.is_last:
            if self.model.taps:
                return self._send(batch.hidden_out, batch.taps)
            return self._send(batch.hidden_out)
        if plan.masks_follow:  # The device runs the layers while the host waits here.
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
