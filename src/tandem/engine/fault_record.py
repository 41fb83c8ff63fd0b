"""Describes a fault for a bug report: the rank at fault, the steps in flight, the kernels, and each worker's stacks.

A record holds the sizes of steps, and never their tokens or images.
"""

from collections.abc import Callable
from typing import Any

from tandem.contracts.deployment import Deployment
from tandem.contracts.step import StepPlan
from tandem.engine.faults import Fault, RankStatus
from tandem.engine.worker_group import WorkerGroup
from tandem.host.stacks import Frame, WorkerStacks

SaveFault = Callable[[dict[str, Any]], None]
"""Stores a fault's record. It must not raise, because the recovery follows."""

_MAX_OUTPUT_CHARACTERS = 20_000
_IDLE_FILES = ("tandem/worker/__main__.py", "tandem/host/wire.py", "/socket.py", "/threading.py")
"""A thread whose innermost call is in one of these files waits for work."""
_LINK_FILES = ("tandem/host/mailbox.py", "tandem/device/links/distributed.py")
"""A thread whose innermost call is in one of these files waits for another rank."""
_EXITED, _FAILED, _FROZEN, _BUSY = "exited", "reported an error", "frozen", "busy"
_WAITING, _IDLE, _UNKNOWN = "waiting for another rank", "idle", "unknown"


def fault_record(fault: Fault, group: WorkerGroup, deployment: Deployment, replica: int) -> dict[str, Any]:
    """Return the record of a fault, as JSON data. Call this before the group is stopped, while the stacks exist."""
    stacks = group.read_stacks()
    workers = [_worker(status, stacks.get(status.rank), deployment) for status in group.ranks]
    finished, in_flight = group.recent_plans()
    return {
        "reason": fault.reason[:_MAX_OUTPUT_CHARACTERS],
        "replica": replica,
        "suspect_ranks": _suspect_ranks(fault, workers),
        "phase": "serving" if all(status.ready for status in group.ranks) else "starting",
        "under_test": str(fault.under_test) if fault.under_test else None,
        "steps_in_flight": [_step(plan, deployment) for plan in in_flight],
        "last_finished_step": _step(finished, deployment) if finished else None,
        "workers": workers,
    }


def _worker(status: RankStatus, stacks: WorkerStacks | None, deployment: Deployment) -> dict[str, Any]:
    """Return one rank's entry. `stacks` is None if the worker has exited, or if its node did not answer."""
    placement, ready = deployment.placements[status.rank], status.ready
    threads = stacks.threads if stacks else []
    return {
        "rank": status.rank,
        "node": placement.node,
        "device": placement.card.device,
        "activity": _activity(status, stacks),
        "process_state": stacks.process_state if stacks else None,
        "exit_code": status.exit_code,
        "start_progress": status.progress.activity if status.progress and not ready else None,
        "kernels": ready.kernels if ready else {},
        "graphs": ready.graphs if ready else 0,
        "transport": ready.transport if ready else None,
        "stacks": [
            {"thread": one.thread_name, "holds_gil": one.owns_gil, "calls": [_call(frame) for frame in one.frames]}
            for one in threads
        ],
        "stack_error": stacks.error if stacks else None,
        "error": status.failure.message[-_MAX_OUTPUT_CHARACTERS:] if status.failure else None,
        # A worker that crashes or raises prints its own stacks, so they are in its output.
        "output": status.output[-_MAX_OUTPUT_CHARACTERS:].splitlines(),
    }


def _activity(status: RankStatus, stacks: WorkerStacks | None) -> str:
    """Return what a rank was doing, judged by its process's state and by the innermost call of each thread."""
    if status.failure:
        return _FAILED
    if status.exit_code is not None:
        return _EXITED
    if stacks and stacks.process_state == "stopped":
        return _FROZEN
    if not stacks or not stacks.threads:
        return _UNKNOWN
    files = [_file(thread.frames[0]) for thread in stacks.threads if thread.frames]
    if any(file.endswith(_LINK_FILES) for file in files):
        return _WAITING
    return _IDLE if all(file.endswith(_IDLE_FILES) for file in files) else _BUSY


def _suspect_ranks(fault: Fault, workers: list[dict[str, Any]]) -> list[int]:
    """Return the ranks that are the likeliest cause.

    When one rank hangs, the other ranks wait for it, or give up with an error. So a frozen rank comes before the rank
    that the fault names. If cards wait for each other inside a kernel, all their ranks are busy, and all are returned.
    """

    def ranks_that_are(activity: str) -> list[int]:
        return [worker["rank"] for worker in workers if worker["activity"] == activity]

    suspects = ranks_that_are(_FROZEN) or list(fault.ranks) or ranks_that_are(_BUSY) or ranks_that_are(_UNKNOWN)
    if not suspects and ranks_that_are(_WAITING):
        return ranks_that_are(_IDLE)  # These ranks never came to the exchange.
    return suspects


def _step(plan: StepPlan, deployment: Deployment) -> dict[str, Any]:
    """Return the kind and the size of a step."""
    if plan.chunks:
        kind, rows = "prefill", [len(chunk.tokens) for chunk in plan.chunks]
    elif plan.decodes:
        kind, rows = "decode", [decode.query_len for decode in plan.decodes]
    else:
        kind, rows = "cache update", []
    slots = [chunk.slot for chunk in plan.chunks] + [decode.slot for decode in plan.decodes]
    return {
        "step": plan.step,
        "kind": kind,
        "canary": deployment.capacity.slots - 1 in slots,
        "rows": rows,
        "chunk_starts": [chunk.start for chunk in plan.chunks],
        "drafts": sum(decode.num_drafts for decode in plan.decodes),
        "depth": plan.depth,
        "images": sum(len(chunk.pixels) for chunk in plan.chunks),
        "grammar": plan.masks_follow or any(decode.masks for decode in plan.decodes),
        "cache_copies": sorted({copy.kind.name for copy in plan.cache_copies}),
    }


def _file(frame: Frame) -> str:
    return frame.filename.replace("\\", "/")


def _call(frame: Frame) -> str:
    """Return a call as one line. The last three parts of its path are enough to find the file."""
    return f"{frame.name} ({'/'.join(_file(frame).split('/')[-3:])}:{frame.line})"
