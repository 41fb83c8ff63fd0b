"""Faults for a real rank. `install` runs inside the worker; `Saboteur` gives the orders from the test."""

import ctypes
import json
import os
import sys
from pathlib import Path

import psutil

from tests.support.planting import plant


class Saboteur:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.environment = plant(folder, f"from tests.support.sabotage import install\ninstall({str(folder)!r})")

    def order(self, runner, action, when="any", **details):
        """Have a rank act before its next plan of that kind: `any`, `admission`, `later chunk` or `decode`."""
        draft = self.folder / "draft"
        draft.write_text(json.dumps({"action": action, "when": when, **details}), encoding="utf-8")
        draft.replace(self.folder / f"order-{runner}")

    @property
    def pending(self):
        return list(self.folder.glob("order-*"))

    def cancel(self):
        for order in self.pending:
            order.unlink()


def install(folder):
    from tandem.files import read_bytes
    from tandem.worker.model_runner import ModelRunner

    step, file = ModelRunner.step, Path(folder, f"order-{sys.orig_argv[-1]}")

    def sabotaged_step(runner, plan):
        try:
            order = json.loads(read_bytes(file))
        except FileNotFoundError:
            return step(runner, plan)
        canary = runner.state.scratch_slot - 1
        chunks = [chunk for chunk in plan.chunks if chunk.start > 0]
        decodes = [decode for decode in plan.decodes if decode.slot != canary]
        spans = {"any": [None], "admission": plan.admissions, "later chunk": chunks, "decode": decodes}[order["when"]]
        if "seed" in order:
            owners = runner.state.owners | {admission.slot: admission for admission in plan.admissions}
            spans = [span for span in spans if owners[span.slot].sampling.seed == order["seed"]]
        if spans:
            if not order.get("always"):
                file.unlink()
            if "last_words" in order:
                print(order["last_words"], flush=True)
            _act(runner, order["action"], spans[0])
        return step(runner, plan)

    ModelRunner.step = sabotaged_step


def hang_with_the_gil():
    """Block inside a C call that keeps the GIL, as a driver call can. No Python thread of the worker runs again."""
    if sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(3_600_000)
    else:
        ctypes.PyDLL(None).sleep(3600)


def _act(runner, action, span):
    import torch

    state = runner.state
    if action == "kill":
        psutil.Process(os.getpid()).kill()
    elif action == "freeze":
        psutil.Process(os.getpid()).suspend()
    elif action == "hang":
        hang_with_the_gil()
    elif action == "nan" and state.gdn_states:
        state.gdn_states[0].state[span.slot] = torch.nan
    elif action == "nan":
        next(iter(state.pages.values()))[state.page_table[span.slot, 0]] = torch.nan
    elif action == "fill":
        pools = [*state.pages.values(), *(pool for name, pool in state.slots.items() if name.startswith("mtp."))]
        for pool in pools + [pool for gdn in state.gdn_states for pool in (gdn.state, gdn.input_ring, gdn.gate_ring)]:
            if pool.numel():
                pool.view(torch.uint8).fill_(0xFF)
    elif action == "change weights":
        max(runner.checksum._tensors, key=torch.numel).view(-1)[-64:] += 0.01
