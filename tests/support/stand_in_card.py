"""Gives CPU ranks what only cards have (a device link, graphs, rival kernels), each sound or with a planted fault."""

import contextlib
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support.planting import PROJECT


def environment(folder, **faults):
    """For a server or a probe. See `install` for the faults."""
    source = f"from tests.support.stand_in_card import install\ninstall(**{faults!r})\n"
    Path(folder, "sitecustomize.py").write_text(source, encoding="utf-8")
    path = os.pathsep.join([str(folder), str(PROJECT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {"PYTHONPATH": path, "TANDEM_CACHE_DIR": str(Path(folder, "cache"))}


def install(link=None, graphs=None, kernels=False, gemms=None, polling=None, shared_memory=True):
    """`link`: sound, corrupts, hangs, crashes, or spoilt by replay. `graphs`: sound or stale.

    `gemms`: chosen together or apart. `polling` runs that link's kernel in Triton's interpreter: sound or deaf.
    """
    is_worker, is_trial = (module in sys.orig_argv for module in ("tandem.worker", "tandem.probes.collectives"))
    if link and not (is_worker or is_trial):
        from tandem.placement import link_probe

        link_probe.device_link_obstacle = lambda cards: None
        if link == "hangs":
            link_probe.TIMEOUT_SECONDS = 2
    if link and (is_worker or is_trial):
        _plant_link(link)
    if link and not (is_worker or is_trial):
        _plant_fast_device_link()
    if is_trial:
        record_graphs(setattr)
    if graphs and is_worker:
        _plant_rerun_graphs(stale=graphs == "stale")
    if kernels and is_worker:
        _plant_kernels()
    if polling and is_worker:
        from tandem.kernels import backends
        from tandem.kernels.triton.tuning import Tuning

        backends.triton_tuning = lambda kind: Tuning(1)
        {"sound": _plant_patient_polling, "deaf": _plant_deaf_polling}[polling]()
    if not shared_memory and is_worker and os.environ["LOCAL_RANK"] == "1":
        from tandem.host import shared_memory

        shared_memory._attach = lambda name, size: open(name + "-refused")  # noqa: SIM115
    if gemms and is_worker:
        _plant_rival_gemms(together=gemms == "together")


class RecordedGraph:
    """Like a card's graph, it repeats operators on the very tensors that it saw, and runs no Python in between."""

    replays = 0

    def capture_begin(self, pool):
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode

        calls = self.calls = []

        class Recording(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, arguments=(), options=None):
                if operator is torch.ops.aten._local_scalar_dense.default:
                    raise RuntimeError("a tensor was read on the host while capturing")
                calls.append((operator, arguments, options or {}, operator(*arguments, **options or {})))
                return calls[-1][-1]

        self.recording = Recording().__enter__()

    def capture_end(self):
        self.recording.__exit__(None, None, None)

    def replay(self):
        RecordedGraph.replays += 1
        for operator, arguments, options, kept in self.calls:
            result = operator(*arguments, **options)
            if operator.namespace == "c10d":
                result[-1].wait()
                continue
            pairs = zip(kept, result, strict=True) if isinstance(kept, tuple | list) else [(kept, result)]
            for old, new in pairs:
                # In inference mode, operators such as `reshape` count as views even when they copy.
                if hasattr(old, "data_ptr") and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record_graphs(plant):
    """`plant` is `setattr`, or pytest's."""
    import torch

    from tandem.device.accelerator import Accelerator

    plant(Accelerator, "new_graph", lambda self: RecordedGraph())
    plant(torch.cpu, "stream", lambda stream: contextlib.nullcontext())
    torch.cpu.graph_pool_handle = object


def use_kernels_that_need_no_compiler(plant):
    """Use the kernels of a card without Triton. A decode step can then be recorded, with breaks for attention."""
    from tandem.kernels import backends

    plant(backends, "backend_loaders", lambda *_: {"PyTorch": lambda: [backends.NATIVE]})


def _plant_rerun_graphs(stale):
    """The reference kernels read tensors on the host, so a whole step cannot be recorded: it is run again instead."""
    from tandem.device.graphs import GraphCapturer

    def capture(self, work):
        # A stale graph works once, and from then on leaves its old results where they are.
        runs = iter([work] if stale else [])
        return SimpleNamespace(replay=lambda: next(runs, (lambda: None) if stale else work)())

    GraphCapturer.available, GraphCapturer.capture = True, capture


def _plant_link(fault):
    from tandem.device.links.distributed import DeviceLink

    all_reduce = DeviceLink.reduce_in_place

    def faulty_reduce(self, tensor):
        is_prefill = len(tensor) > 64
        if fault == "hangs" and is_prefill:
            time.sleep(600)
        if fault == "crashes" and os.environ["LOCAL_RANK"] == "1":
            os._exit(139)
        all_reduce(self, tensor)
        if (fault == "corrupts" and is_prefill) or (fault == "spoilt by replay" and RecordedGraph.replays):
            tensor[-1, -1] += 1

    DeviceLink.reduce_in_place = faulty_reduce


def _plant_kernels():
    import torch.nn.functional as F

    from tandem.kernels import backends
    from tandem.kernels.gemm import Gemm, GemmBackend
    from tandem.kernels.ops import Ops

    def cannot_compile(*arguments):
        raise RuntimeError("no C++ compiler was found")

    def drops_the_last_input(matrix, dtype):
        return Gemm(lambda x: F.linear(x[None, :, :-1], matrix.data[:, :-1]))

    ops = {
        "fused_add_rms_norm": Ops().fused_add_rms_norm,
        "swiglu": lambda *arguments: Ops().swiglu(*arguments) * 1.01,
        "gated_norm": cannot_compile,
        "sample": lambda *arguments: os._exit(139),
    }
    planted = backends.Backend("triton", ops, [GemmBackend("vendor", drops_the_last_input)])
    backends.backend_loaders = lambda *_: {"Triton": lambda: [planted]}


def _plant_rival_gemms(together):
    """Two right GEMMs whose results differ in type and splits. Each rank finds another one the faster."""
    import torch

    from tandem.device.parallel import ParallelGroups
    from tandem.kernels import backends
    from tandem.kernels.gemm import Gemm, GemmBackend
    from tandem.worker.kernel_selection import KernelSelector

    def whole(matrix, dtype):
        return Gemm(lambda x: (x.double() @ matrix.data.double().T)[None])

    def split(matrix, dtype):
        halves = matrix.data.chunk(2, dim=1)
        return Gemm(lambda x: torch.stack([a @ b.T for a, b in zip(x.chunk(2, dim=1), halves, strict=True)]))

    def seconds(self, test, gemm, *_):
        if "whole" not in (name := gemm.run.__qualname__) and "split" not in name:
            return 9.0
        return {"0": (1.0, 3.0), "1": (2.0, 1.0)}[os.environ["LOCAL_RANK"]]["split" in name]

    rivals = backends.Backend("rivals", gemms=[GemmBackend("whole", whole), GemmBackend("split", split)])
    backends.backend_loaders = lambda *_: {"rivals": lambda: [rivals]}
    KernelSelector._time_gemm = seconds
    if not together:
        ParallelGroups.all_gather_object = lambda self, value: [value]
        # Otherwise the slower rank would recall the other's choice.
        os.environ["TANDEM_CACHE_DIR"] = os.path.join(os.environ["TANDEM_CACHE_DIR"], os.environ["LOCAL_RANK"])


def _plant_patient_polling():
    from tandem.device.links import polling

    polling.TIMEOUT_SECONDS = 120.0  # the interpreter is slow, and the other rank may have no core
    polling.seconds_per_poll = lambda time_polls: time_polls(1)


def _plant_deaf_polling():
    """The kernel stops before its first poll, so it never sees the other rank's answer."""
    from tandem.device.links import polling

    polling.seconds_per_poll = lambda time_polls: 1.0
    polling.max_polls = lambda *_: 0


def _plant_fast_device_link():
    """Only the device link is really probed. The others pass, and are slow."""
    from tandem.placement import link_probe

    run = link_probe.run_link_test
    slow = link_probe.LinkResult(latency_us=1e7, gigabytes_per_second=1e-6, memory_gigabytes_per_second=1e-3)
    link_probe.run_link_test = lambda cards, test: run(cards, test) if test.link == "device" else slow
