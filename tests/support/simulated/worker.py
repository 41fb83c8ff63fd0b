"""A worker process around the simulated rank, with faults that tests switch on by making files in a folder."""

import json
import os
import sys
import threading
import time
from pathlib import Path
from socket import create_connection

from msgspec.structs import replace

from tandem.contracts.components import GRAPHS, KernelCandidate, KernelKey
from tandem.contracts.disk_cache import DiskJob, DiskResult, entry_file
from tandem.contracts.messages import SECRET_VARIABLE, Failure, Hello, Progress, Ready, ToWorker
from tandem.contracts.request import Logprobs
from tandem.contracts.step import StepMasks
from tandem.host.wire import Wire
from tests.support.simulated.rank import SimulatedRank

DEADLY_TOKEN = 490
NAN_SEED = 13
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
        if switch("trial-hangs"):
            threading.Event().wait()
    wire.send(Progress("warming up"))
    graphs = 0 if GRAPHS in assignment.disabled else 4
    kernels = {"swiglu": "plain" if FANCY_KERNEL in assignment.disabled else "fancy"}
    weights = [("m/first.safetensors", 1), ("m/second.safetensors", 2 + switch("other-weights"))]
    wire.send(Ready(os.getpid(), 1000, 2000, 3000, kernels, graphs, [], weights=weights))

    simulated = SimulatedRank(assignment.deployment.capacity, assignment.deployment.pp_size)
    simulated.spoils = lambda admission, _: admission.sampling.seed == NAN_SEED or (graphs and switch("graphs-nan"))
    held = []

    def receive_masks():
        while not isinstance(message := wire.receive(), StepMasks):
            held.append(message)
        return message

    while True:
        plan = held.pop(0) if held else wire.receive()
        if isinstance(plan, DiskJob):
            threading.Thread(target=run_disk_job, args=(plan, simulated, int(rank), wire, switch), daemon=True).start()
            continue
        if any(DEADLY_TOKEN in chunk.tokens for chunk in plan.chunks):
            die("device-side assert")
        if plan.verify_weights and switch(f"killed-in-canary-{os.getpid()}"):
            os.kill(os.getpid(), 9)
        if plan.verify_weights and switch(f"link-breaks-in-canary-{os.getpid()}"):
            wire.send(Failure("RuntimeError: Connection closed by peer"))
            os._exit(1)
        result = simulated.run(plan, receive_masks() if plan.masks_follow else None)
        if switch(f"drift-{os.getpid()}"):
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


def run_disk_job(job, simulated, rank, wire, switch):
    while switch("disk-hangs"):
        time.sleep(0.01)
    failed = {}
    for pool, entries in ((simulated._snapshots, job.snapshots), (simulated._pages, job.pages)):
        for entry, index in entries:
            file = entry_file(job.folder, entry, rank, temporary=job.write)
            try:
                if not job.write:
                    pool[index] = json.loads(file.read_bytes())
                    continue
                file.write_bytes(json.dumps(pool[index]).encode())
                if switch("disk-full"):
                    raise OSError("No space left on device")
            except (OSError, ValueError) as error:
                failed[entry] = str(error)
    wire.send(DiskResult(job.write, failed))


def die(error_output):
    print(error_output, file=sys.stderr, flush=True)
    os._exit(3)
