"""The polling link counts polls, and must turn its timeout into the right count for any exchange."""

import mmap
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed")

from tandem.device.links.polling import TIMEOUT_SECONDS, PollingLink, max_polls, seconds_per_poll
from tandem.kernels.triton import all_gather
from tandem.kernels.triton.all_gather import BLOCK
from tandem.kernels.triton.tuning import Tuning


@pytest.mark.parametrize("launch", [2e-5, 2e-3])
@pytest.mark.parametrize("programs", [1, 5, 32, 1000])
def test_the_timeout_is_right_whatever_a_launch_costs_and_however_many_programs_poll(launch, programs):
    def poll(programs):
        return 1e-6 + 5e-7 * min(programs, 32)

    timed = [seconds_per_poll(lambda polls, count=count: launch + polls * poll(count)) for count in (1, 32)]
    assert max_polls(programs * BLOCK, *timed) * poll(programs) == pytest.approx(TIMEOUT_SECONDS, rel=0.01)


class LaunchRecorder:
    """Stands in for the kernel, and notes which build of it Triton would take for each launch."""

    def __init__(self):
        self.builds = set()

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            # The arguments after these are constants, or are excluded from specialisation.
            self.builds.add(tuple(map(self._specialisation, arguments[:8])))

        return launch

    @staticmethod
    def _specialisation(argument):
        from triton._C.libtriton import native_specialize_impl
        from triton.backends.compiler import BaseBackend

        return native_specialize_impl(BaseBackend, argument, False, True, True)


def test_no_exchange_compiles_the_kernel_while_the_other_card_already_polls(monkeypatch):
    recorder = LaunchRecorder()
    monkeypatch.setattr(all_gather, "all_gather_kernel", recorder)
    card = SimpleNamespace(device=torch.device("cpu"), seconds=lambda work, repeats: work() or 1e-3)
    capturer = SimpleNamespace(before_replay=lambda call: call())
    link = PollingLink(card, capturer, Tuning(1), mmap.mmap(-1, PollingLink.size(2)), 0, 2, lambda: None, None)
    compiled = set(recorder.builds)
    for first, words in [(0, 1), (0, 6), (0, 40), (0, 2560), (1, 2560), (3, 7)]:
        link.all_gather(torch.zeros(3000)[first : first + words])
    assert recorder.builds == compiled
