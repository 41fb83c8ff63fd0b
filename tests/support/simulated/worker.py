"""A worker process around the simulated rank, with faults that tests switch on by making files in a folder."""

import errno
import os
import sys
import threading
import time
from pathlib import Path
from socket import create_connection

from msgspec.structs import replace

from tandem.contracts.components import GRAPHS, POLLING_LINK, KernelCandidate, KernelKey
from tandem.contracts.disk_cache import DiskJob, DiskResult
from tandem.contracts.messages import SECRET_VARIABLE, Failure, Hello, Progress, Ready, ToWorker
from tandem.contracts.request import Logprobs
from tandem.contracts.step import StepMasks
from tandem.host.wire import Wire
from tests.support.simulated.rank import SimulatedRank

DEADLY_TOKEN = 490
NAN_SEED = 13
PAGE_BYTES = 12288
"""A page on disk, with one stage: one layer and the MTP head, with the header, in whole blocks."""
FANCY_KERNEL = KernelCandidate(KernelKey("swiglu"), "fancy")


def main(switches):
    host, port, rank = sys.orig_argv[-3:]
    wire = Wire(create_connection((host, int(port))), ToWorker)
    wire.send(Hello(int(rank), os.environ[SECRET_VARIABLE]))
    assignment = wire.receive()
    placements = assignment.deployment.placements

    def switch(name):
        return Path(switches, name).exists()

    if switch("no-memory"):
        wire.send(Failure("The model needs 99 GiB.", permanent=True))
        os._exit(1)
    if switch("card-taken"):
        wire.send(Failure("OutOfMemoryError: XPU out of memory."))
        os._exit(1)
    if switch("freezes") and rank == "1":
        Path(switches, "freezes").unlink()
        threading.Event().wait()
    if switch("broken") and rank == "0":
        die("the driver is gone")
    if FANCY_KERNEL not in assignment.disabled and rank == "0":
        wire.send(Progress("trying a kernel", under_test=FANCY_KERNEL))
        if switch("trial-crashes"):
            die("illegal instruction")
        if switch("trial-lacks-memory"):
            die("XPU out of memory")
        if switch("trial-hangs"):
            threading.Event().wait()
    wire.send(Progress("warming up"))
    graphs = 0 if GRAPHS in assignment.disabled else 4
    kernels = {"swiglu": "plain" if FANCY_KERNEL in assignment.disabled else "fancy"}
    weights = [("m/first.safetensors", 1), ("m/second.safetensors", 2 + switch("other-weights"))]
    source_hash = "new" if switch("other-code") else "old"
    wire.send(Ready(os.getpid(), 1000, 2000, 3000, kernels, graphs, [], weights=weights, source_hash=source_hash))

    simulated = SimulatedRank(assignment.deployment.capacity, assignment.deployment.pp_size)
    simulated.spoils = lambda admission, _: admission.sampling.seed == NAN_SEED or (graphs and switch("graphs-nan"))
    simulated.file_bytes["kv"] = PAGE_BYTES - 100
    held = []
    canary_slot, canary_runs = assignment.deployment.capacity.slots - 1, 0

    def receive_masks():
        while not isinstance(message := wire.receive(), StepMasks):
            held.append(message)
        return message

    while True:
        plan = held.pop(0) if held else wire.receive()
        if isinstance(plan, DiskJob):
            arguments = (plan, simulated, int(rank), wire, switches)
            threading.Thread(target=run_disk_job, args=arguments, daemon=True).start()
            continue
        if any(DEADLY_TOKEN in chunk.tokens for chunk in plan.chunks):
            die("device-side assert")
        if plan.verify_weights and switch(f"killed-in-canary-{os.getpid()}"):
            os.kill(os.getpid(), 9)
        while plan.verify_weights and switch(f"hangs-in-canary-{os.getpid()}"):
            time.sleep(0.01)
        if plan.verify_weights and switch(f"link-breaks-in-canary-{os.getpid()}"):
            wire.send(Failure("RuntimeError: Connection closed by peer"))
            os._exit(1)
        times_out = switch("polling-times-out") or switch(f"polling-times-out-{os.getpid()}")
        if times_out and POLLING_LINK not in assignment.disabled:
            wire.send(Failure("PollingTimeoutError: a card waited over 1 s for another"))
            os._exit(1)
        result = simulated.run(plan, receive_masks() if plan.masks_follow else None)
        if any(admission.slot == canary_slot for admission in plan.admissions):
            canary_runs += 1
        in_canary = any(decode.slot == canary_slot for decode in plan.decodes)
        canary_drifts = switch(f"canary-drifts-{os.getpid()}") or switch(f"drift-in-run-{canary_runs}")
        if switch(f"drift-{os.getpid()}") or (in_canary and canary_drifts):
            drifted = [replace(one, logprobs=[Logprobs(-1.0, ())] * len(one.logprobs)) for one in result.outputs]
            result = replace(result, outputs=drifted)
        time.sleep(0.002)
        if switch(f"other-tokens-{os.getpid()}"):
            wrong = [replace(one, tokens=[token ^ 1 for token in one.tokens]) for one in result.outputs]
            result = replace(result, outputs=wrong)
        if switch(f"other-drafts-{os.getpid()}"):
            result = replace(result, outputs=[replace(one, drafts=[*one.drafts, 1]) for one in result.outputs])
        if placements[int(rank)].shard.is_last:
            wire.send(result)


def over_quota(job, switches):
    """The switch `disk-full` holds the number of entries' files that fit."""
    return len(list(Path(job.folder).parent.rglob("*-*-*.*"))) > int(Path(switches, "disk-full").read_text())


def run_disk_job(job, simulated, rank, wire, switches):
    def switch(name):
        return Path(switches, name).exists()

    while switch("disk-hangs"):
        time.sleep(0.01)
    failed = {}
    simulated.corrupted = switch(f"drift-{os.getpid()}")
    for entry, copy in simulated.disk_copies(job, rank):
        try:
            copy()
            if job.write and switch("disk-full") and over_quota(job, switches):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            failed[entry] = error.strerror
        except ValueError:
            failed[entry] = "damaged"
    wire.send(DiskResult(job.write, failed))


def die(error_output):
    print(error_output, file=sys.stderr, flush=True)
    os._exit(3)
