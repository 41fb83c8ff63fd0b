"""A card's read bandwidth, as JSON: `python -m benchmarks.bandwidth cuda:0`."""

import json
import sys

import torch

from tandem.device.accelerator import Accelerator


def main(device: str) -> None:
    accelerator = Accelerator(torch.device(device).type)
    values = torch.randn(2**30 if accelerator.is_card else 2**26, device=accelerator.device)
    seconds = accelerator.seconds(lambda: [values.sum() for _ in range(8)])
    name = accelerator.module.get_device_name() if accelerator.is_card else "CPU"
    print(json.dumps({"card": name, "bytes_per_second": 8 * values.nbytes / seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
