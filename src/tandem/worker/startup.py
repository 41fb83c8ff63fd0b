"""Starts a rank from its assignment: loads the weights, tests the kernels, and warms up."""

import gc
import os
from collections.abc import Callable
from dataclasses import replace

import torch

from tandem.contracts.components import GRAPHS, PREFILL_GRAPHS
from tandem.contracts.deployment import CheckResult
from tandem.contracts.messages import Assignment, Progress, Ready
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.links.connect import Connector
from tandem.device.parallel import ParallelGroups
from tandem.host.probe_cache import ProbeCache
from tandem.host.rendezvous import Store
from tandem.kernels.selftest.compare import describe
from tandem.loader.load import load_rank
from tandem.loader.low_bit_head import make_low_bit_head
from tandem.worker.autotune import Autotuner
from tandem.worker.contexts import draft_context, model_context
from tandem.worker.head_selection import select_screened_head
from tandem.worker.kernel_selection import KernelSelector
from tandem.worker.model_runner import ModelRunner
from tandem.worker.step.microbatch import max_microbatch_rows
from tandem.worker.warmup import Warmup

_LINK_TIMEOUT_SECONDS = 600.0
"""One rank may rightly wait long while another compiles. The supervisor notices a hung step much sooner."""
_BYTES_PER_THREAD = 128 << 20
"""With less to read than this, threads spend longer waiting for each other than they save."""


@torch.inference_mode()
def start_rank(
    assignment: Assignment, index: int, store: Store, address: str, report: Callable[[Progress], None]
) -> tuple[ModelRunner, Ready]:
    """Load, test and warm up one rank.

    The other ranks reach this rank at `address`, by which this rank reaches the front end.
    """
    deployment = assignment.deployment
    placement, settings, dtype = deployment.placements[index], deployment.settings, getattr(torch, deployment.dtype)
    torch.set_num_threads(placement.threads)
    accelerator = Accelerator(placement.card.kind)
    capturer = GraphCapturer(accelerator)
    report(Progress("meeting the other ranks"))
    prefill_bytes = (
        max_microbatch_rows(deployment.capacity.max_chunk_tokens) * deployment.config.hidden_size * dtype.itemsize
    )
    timeout = max(_LINK_TIMEOUT_SECONDS, settings.step_timeout or 0)
    connector = Connector(
        placement.shard, accelerator, capturer, store, address, prefill_bytes, timeout, assignment.disabled
    )
    groups = connector.connect(deployment.transports)

    def loaded(done: int, total: int) -> None:
        report(Progress("loading weights", done, total))

    weights = load_rank(
        deployment.folder,
        deployment.config,
        settings,
        placement.shard,
        dtype,
        accelerator.device,
        loaded,
        deployment.draft_folder,
    )
    if placement.low_bit_head and weights.head:
        weights = replace(weights, low_bit_head=make_low_bit_head(weights.head))
    autotuner = Autotuner(accelerator, groups, ProbeCache([placement.card]), assignment.disabled, report)
    graphs = _first_graph(assignment, accelerator, groups, autotuner, report)
    selector = KernelSelector(deployment, accelerator, groups, autotuner, capturer if graphs else None)
    context = model_context(deployment, placement.shard, selector, groups)
    drafts = draft_context(deployment, context, selector)
    screened_head = None
    if placement.may_screen_head:
        screened_head = select_screened_head(selector, context, weights, forced=settings.screen_head is True)
    runner = ModelRunner(deployment, context, drafts, weights, screened_head, groups, accelerator)

    torch.set_num_threads(min(placement.threads, 1 + runner.checksum.weight_bytes // _BYTES_PER_THREAD))
    accelerator.release_cache()
    warmup = Warmup(runner, groups, deployment.capacity, report, placement.graph_segments)
    if accelerator.is_card:
        warmup.prefill()
        accelerator.release_cache()
    if graphs:
        autotuner.checks.append(warmup.decode_graphs(capturer))
    elif accelerator.is_card:
        warmup.decode_eagerly()
    if reason := assignment.disabled.get(PREFILL_GRAPHS):
        autotuner.checks.append(CheckResult(PREFILL_GRAPHS, False, reason, remembered=True))
    if runner.decode.graphs and not groups.all_max([bool(reason)])[0] and (check := warmup.prefill_graphs(capturer)):
        autotuner.checks.append(check)
    step_times = warmup.time_steps() if accelerator.is_card else []
    if accelerator.is_card:
        warmup.rehearse()
    accelerator.synchronize()
    gc.collect()
    gc.freeze()  # or a full collection over torch's objects would stall a step now and then
    return runner, Ready(
        pid=os.getpid(),
        weight_bytes=runner.checksum.weight_bytes,
        memory_bytes=accelerator.module.memory_allocated() if accelerator.is_card else runner.allocated_bytes,
        reserved_bytes=accelerator.reserved_bytes(),
        kernels=selector.names,
        graphs=len(runner.decode.graphs),
        checks=connector.checks + autotuner.checks,
        transport=connector.transport,
        arithmetic=selector.fingerprint,
        weights=runner.checksum.digest,
        step_times=step_times,
    )


def _first_graph(
    assignment: Assignment,
    accelerator: Accelerator,
    groups: ParallelGroups,
    autotuner: Autotuner,
    report: Callable[[Progress], None],
) -> bool:
    """Capture a tiny graph, and return whether to use graphs at all.

    Kernels are timed inside graphs, and must not be blamed for a broken capture.
    """
    capturer = GraphCapturer(accelerator)
    if assignment.deployment.settings.enforce_eager or not capturer.available:
        return False
    failure = assignment.disabled.get(GRAPHS)
    if failure is None:
        report(Progress("checking graphs", under_test=GRAPHS))
        counter = torch.zeros(1, device=accelerator.device).add_(0)
        try:
            capturer.capture(lambda: counter.add_(1)).replay()
        except Exception as error:
            failure = describe(error)
        accelerator.synchronize()
        report(Progress("checking graphs"))
    if not groups.all_max([failure is not None])[0]:
        return True
    autotuner.checks.append(
        CheckResult(GRAPHS, False, failure or "they failed on another rank", GRAPHS in assignment.disabled)
    )
    return False
