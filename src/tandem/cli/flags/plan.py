"""Lists the flags that `tandem plan` adds to those of `tandem serve`."""

import re

from tandem.cli.flags.flag import Flag
from tandem.cli.flags.values import choice, items, number

B70_BANDWIDTH = 608.0


def _sizes(text: str) -> tuple[int, ...]:
    read = number(0, 2**20, exclusive=True)
    return tuple(int(read(re.sub(r"(?i)\s*g(i?b)?$", "", part)) * 2**30) for part in items(text))


FLAGS = (
    Flag("--card-memory LIST", _sizes, "GiB on each card, such as 32,32. Default: this machine's cards"),
    Flag("--card-kind KIND", choice("xpu", "cuda"), "xpu or cuda. Default: the installed PyTorch's kind, else xpu"),
    Flag(
        "--bandwidth GB/S",
        number(0, 2**20, exclusive=True),
        f"One card's memory bandwidth, for the speed limit. Default: {B70_BANDWIDTH:.0f}, an Arc Pro B70's",
    ),
    Flag("--json", help="Print the plan as JSON"),
)
