"""Many polled exchanges of changing data between two streams of one card, which run at once as two cards would.

Prints JSON. Sizes change from one exchange to the next, and the counters wrap on the way.
"""

import argparse
import json
import mmap
import time

import torch

from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.links.polling import PollingLink
from tandem.kernels.backends import triton_tuning

WORDS = (2560, 10240, 20480, 10240, 5120, 40960, 16, 10240)
"""From a fraction of a row to 16 rows of the 27B."""
EXCHANGES = 250
"""In one graph."""


class Side:
    def __init__(self, accelerator: Accelerator, memory: mmap.mmap, rank: int, first_count: int) -> None:
        capturer, device = GraphCapturer(accelerator), accelerator.device
        self.link = PollingLink(
            accelerator, capturer, triton_tuning(accelerator.kind), memory, rank, 2, lambda: None, None
        )
        self.link.buffers.state[0] = self.link.buffers.flags[rank] = first_count
        self.rank, self.capturer, self.stream = rank, capturer, accelerator.module.Stream()
        # Both sides start from the same values and change them alike, so each knows what the other sends.
        generator = torch.Generator(device).manual_seed(0)
        self.values = torch.randint(2**31 - 1, (2, max(WORDS)), generator=generator, device=device, dtype=torch.int32)
        self.wrong = torch.zeros_like(self.values)

    def run(self, gather) -> None:
        for index in range(EXCHANGES):
            words = WORDS[index % len(WORDS)]
            self.values.add_(0x3C6EF35F)
            self.wrong[:, :words] |= gather(self.values[self.rank, :words]) ^ self.values[:, :words]


@torch.inference_mode()
def measure(device: str, count: int) -> dict:
    accelerator = Accelerator(device.partition(":")[0])
    memory = mmap.mmap(-1, -(-PollingLink.size(2) // 2**16) * 2**16)
    accelerator.register(memory)
    sides = [Side(accelerator, memory, rank, 2**31 - count // 2) for rank in range(2)]
    graphs = []
    for side in sides:
        side.run(lambda x, side=side: side.values[:, : len(x)].clone())  # loads the other kernels
        graphs.append(side.capturer.capture(lambda side=side: side.run(side.link.all_gather)))
    accelerator.synchronize()
    began, replays = time.perf_counter(), -(-count // EXCHANGES)
    for _ in range(replays):
        for side, graph in zip(sides, graphs, strict=True):
            with accelerator.module.stream(side.stream):
                graph.replay()
    accelerator.synchronize()
    seconds = time.perf_counter() - began
    for side in sides:
        side.link.check()
    return {
        "exchanges": replays * EXCHANGES,
        "counted": [(int(side.link.buffers.state[0, 0]) - 2**31 + count // 2) % 2**32 for side in sides],
        "wrong_words": sum(int(side.wrong.count_nonzero()) for side in sides),
        "seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--count", type=int, default=1_000_000)
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
