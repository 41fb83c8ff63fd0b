"""The polling link counts polls, and must turn its timeout into the right count for any exchange."""

import pytest

pytest.importorskip("triton", reason="Triton is not installed")

from tandem.device.links.polling import TIMEOUT_SECONDS, max_polls, seconds_per_poll
from tandem.kernels.triton.all_gather import BLOCK


@pytest.mark.parametrize("launch", [2e-5, 2e-3])
@pytest.mark.parametrize("programs", [1, 5, 32, 1000])
def test_the_timeout_is_right_whatever_a_launch_costs_and_however_many_programs_poll(launch, programs):
    def poll(programs):
        return 1e-6 + 5e-7 * min(programs, 32)

    timed = [seconds_per_poll(lambda polls, count=count: launch + polls * poll(count)) for count in (1, 32)]
    assert max_polls(programs * BLOCK, *timed) * poll(programs) == pytest.approx(TIMEOUT_SECONDS, rel=0.01)
