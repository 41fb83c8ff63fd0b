"""A real worker that computes wrongly without any error, and dies before a canary can notice, as a failing card may."""

import os
from pathlib import Path

import psutil

from tests.support.planting import plant


class Corrupter:
    """Gives the order from outside. The server must be started with `environment`."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self.environment = plant(folder, f"from tests.support.corruption import install\ninstall({str(folder)!r})")

    def corrupt(self, pid):
        """Have a worker zero its keys and values from its next step on."""
        (self._folder / f"corrupt-{pid}").touch()

    def has_begun(self, pid):
        return not (self._folder / f"corrupt-{pid}").exists()


def install(folder):
    from tandem.model.weights import AttentionWeights
    from tandem.worker.model_runner import ModelRunner

    step, order = ModelRunner.step, Path(folder, f"corrupt-{os.getpid()}")
    corrupted = False

    def corrupted_step(runner, plan):
        nonlocal corrupted
        if not corrupted and order.exists():
            corrupted = True
            for layer in runner.model._weights.layers:
                if isinstance(layer.mixer, AttentionWeights):
                    layer.mixer_norm.zero_()  # In place, so that graphs see it too. Every format has this tensor.
            order.unlink()
        canary_slot = runner.state.scratch_slot - 1
        if corrupted and any(span.slot == canary_slot for span in [*plan.admissions, *plan.decodes]):
            psutil.Process().kill()
        return step(runner, plan)

    ModelRunner.step = corrupted_step
