"""The speed table: a model's shape with random weights, through the real server over HTTP.

Random weights accept no drafts, so drafting is reported as the time of a step. With --against, each part runs on
another checkout and then on this one, with the same prompts, and the table has each row's ratio.
"""

import argparse
import sys
import time
from dataclasses import replace

from benchmarks.parts import agents, gguf, moe, ranks, serving
from benchmarks.support.bench import Bench, absolute_path, add_options
from benchmarks.support.table import Table, compared, run_apart

PARTS = {
    part.__name__: part
    for part in (
        serving.plain, serving.drafts, serving.long, serving.int4, serving.int8, serving.streams, serving.streams_int4,
        serving.dflash, serving.dflash_prefill, serving.two_ranks,
        agents.agents, agents.real_agents, agents.real_agents_cached,
        ranks.inside, ranks.intel, ranks.fallbacks, ranks.exchange, ranks.time_sharing, ranks.baseline,
        moe.moe, moe.moe_int4, moe.moe_inside, gguf.gguf,
    )
}  # fmt: skip
NEEDS = {
    "draft_model": ("dflash", "dflash_prefill"),
    "bf16": ("fallbacks", "gguf"),
    "moe": ("moe", "moe_int4", "moe_inside"),
    "gguf": ("gguf",),
}
"""The parts that cannot run without each option."""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", type=absolute_path, help="A folder with config.json and, for the grammar's row, the tokenizer"
    )
    parser.add_argument("--draft-model", type=absolute_path, help="Likewise for its DFlash2 draft model")
    parser.add_argument("--bf16", type=absolute_path, help="Likewise for the model with 16-bit weights")
    parser.add_argument("--moe", type=absolute_path, help="Likewise for a mixture of experts")
    parser.add_argument(
        "--gguf", type=absolute_path, help="The model as a GGUF file, from scripts/write_random_gguf.py"
    )
    parser.add_argument("--agents", type=int, nargs="+", default=[1, 4, 8], help="How many real agents run at once")
    parser.add_argument("--against", type=absolute_path, metavar="CHECKOUT", help="Another checkout, such as a release")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="Default: every part whose models are given")
    add_options(parser)
    options = parser.parse_args()
    lacking = {part: name for name, parts in NEEDS.items() if not getattr(options, name) for part in parts}
    for part in options.only or ():
        if part in lacking:
            parser.error(f"{part} needs --{lacking[part].replace('_', '-')}")
    options.only = options.only or [part for part in PARTS if part not in lacking]
    return options


def main() -> None:
    options = parse_options()
    if options.against and not (options.against / "src/tandem").is_dir():
        sys.exit(f"--against {options.against} has no src/tandem. Name the root of a checkout.")
    card = run_apart("bandwidth", options.device)
    print(f"{card['card']}: reads {card['bytes_per_second'] / 1e9:,.0f} GB/s")
    bench = Bench(options, options.model, card["bytes_per_second"])
    if options.against:
        table = Table("What", "This checkout", options.against.name, "Times better", "Remark")
    else:
        table = Table("What", "Measured", "Remark")
    failed = False
    for name in options.only:
        began = time.perf_counter()
        rows = PARTS[name](replace(bench))
        lines = ((row.what, row.figure, row.remark) for row in rows)
        if options.against:
            lines = compared(rows, PARTS[name](replace(bench, checkout=options.against, profiles={})))
        try:
            for cells in lines:
                table.row(*cells)
        except Exception as error:  # The other parts are still worth having.
            failed = True
            print(f"{name} failed: {repr(error)[-1500:]}", file=sys.stderr)
        print(f"  {name} took {time.perf_counter() - began:.0f} s", file=sys.stderr)
    for title, kernels in bench.profiles.items():
        table = Table(f"{title}, under the profiler", "Launches", "ms")
        for kernel, count, milliseconds in kernels:
            table.row(kernel, count or "", f"{milliseconds:.2f}")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
