"""From an assignment to a proved rank."""

import gc
import os
import socket
from collections.abc import Callable

import torch

from tandem.contracts.deployment import CheckResult
from tandem.contracts.messages import GRAPHS, Assignment, Progress, Ready
from tandem.device.accelerator import Accelerator
from tandem.device.communicators import open_store
from tandem.device.graphs import Recorder
from tandem.device.parallel import Mesh, join_mesh
from tandem.host.probe_cache import ProbeCache
from tandem.kernels.ops import NEEDS_HOST
from tandem.loader.load import load_rank
from tandem.model.context import Parts
from tandem.worker.autotune import Contest, describe
from tandem.worker.kernel_selection import KernelChoice
from tandem.worker.model_runner import Rank
from tandem.worker.warmup import Rehearsal

MeshMaker = Callable[[Accelerator, Recorder], Mesh]
_BYTES_PER_THREAD = 128 << 20
"""With less to read than this, threads spend longer waiting for each other than they save."""


def joining(assignment: Assignment, index: int, connection: socket.socket) -> MeshMaker:
    """The other ranks reach this one at the address by which it reaches the front end."""
    deployment = assignment.deployment

    def join(accelerator: Accelerator, recorder: Recorder) -> Mesh:
        shard, ranks = deployment.placements[index].shard, len(deployment.placements)
        if ranks == 1:
            return Mesh(shard, recorder)
        store, address = open_store(assignment.rendezvous, index, ranks), connection.getsockname()[0]
        return join_mesh(shard, accelerator, recorder, store, address, deployment.link, deployment.link_in_graphs)

    return join


@torch.inference_mode()
def start_rank(
    assignment: Assignment, index: int, make_mesh: MeshMaker, report: Callable[[Progress], None]
) -> tuple[Rank, Ready]:
    deployment = assignment.deployment
    placement, settings, dtype = deployment.placements[index], deployment.settings, getattr(torch, deployment.dtype)
    torch.set_num_threads(placement.threads)
    accelerator = Accelerator(placement.card.kind)
    recorder = Recorder(accelerator)
    report(Progress("meeting the other ranks"))
    mesh = make_mesh(accelerator, recorder)

    def loaded(done: int, total: int) -> None:
        report(Progress("loading weights", done, total))

    weights = load_rank(
        deployment.folder, deployment.config, settings, placement.shard, dtype, accelerator.device, loaded
    )
    contest = Contest(accelerator, mesh, ProbeCache([placement.card]), assignment.banned, report)
    graphs = _first_graph(assignment, accelerator, mesh, contest, report)
    choice = KernelChoice(deployment, placement.shard, accelerator, contest, graphs)
    parts = Parts(deployment.config, placement.shard, dtype, choice.operations(), choice.bind, mesh)
    rank = Rank(deployment, parts, weights, mesh, accelerator)
    if graphs and accelerator.is_card and (slow := [n for n in NEEDS_HOST if choice.names.get(n) == "torch"]):
        contest.checks.append(CheckResult(GRAPHS, False, f"the reference kernels cannot be captured: {sorted(slow)}"))
        graphs = False

    torch.set_num_threads(min(placement.threads, 1 + rank.audit.weight_bytes // _BYTES_PER_THREAD))
    accelerator.release_cache()
    rehearsal = Rehearsal(rank, mesh, deployment.capacity, report)
    if accelerator.is_card:
        rehearsal.prefill()
        accelerator.release_cache()
    if (accelerator.is_card or graphs) and (check := rehearsal.decode(recorder if graphs else None)):
        contest.checks.append(check)
    accelerator.synchronize()
    gc.collect()
    gc.freeze()  # or a full collection over torch's objects would stall a step now and then
    return rank, Ready(
        pid=os.getpid(),
        weight_bytes=rank.audit.weight_bytes,
        memory_bytes=accelerator.module.memory_allocated() if accelerator.is_card else rank.allocated_bytes,
        reserved_bytes=accelerator.reserved_bytes(),
        kernels=choice.names,
        graphs=len(rank.decoder.graphs),
        checks=contest.checks,
        arithmetic=choice.fingerprint,
    )


def _first_graph(
    assignment: Assignment, accelerator: Accelerator, mesh: Mesh, contest: Contest, report: Callable[[Progress], None]
) -> bool:
    """Whether to use graphs at all. Kernels are timed inside them, and must not take the blame for a broken capture."""
    recorder = Recorder(accelerator)
    if assignment.deployment.settings.enforce_eager or not recorder.available:
        return False
    failure = assignment.banned.get(GRAPHS)
    if failure is None:
        report(Progress("proving graphs", trial=GRAPHS))
        counter = torch.zeros(1, device=accelerator.device).add_(0)
        try:
            recorder.record(lambda: counter.add_(1)).replay()
        except Exception as error:
            failure = describe(error)
        accelerator.synchronize()
        report(Progress("proving graphs"))
    if not mesh.worst([failure is not None])[0]:
        return True
    contest.checks.append(
        CheckResult(GRAPHS, False, failure or "they failed on another rank", GRAPHS in assignment.banned)
    )
    return False
