"""Checks `tandem tune` against a separate benchmark: python -m benchmarks.tune_check MODEL [tune's flags] --out FILE

Runs tune, and then `tandem bench --agents` on a new server for each of its best set-ups. The check passes if tune kept
its duration, and bench finds the chosen set-up within 3% of the fastest.
"""

import argparse
import asyncio
import subprocess
import sys
import time
from pathlib import Path

from tandem.cli.flags.config_file import read_config
from tandem.cli.flags.parser import Given
from tandem.cli.launch import launch_parser
from tandem.cli.tune.progress import Progress
from tandem.cli.tune.server import running_server
from tandem.cli.tune.setups import label
from tandem.cli.tune.traffic import ROUNDS, Traffic
from tandem.cli.tune.trials import TIE_SHARE, ranked
from tandem.qualify.agents import AgentsResult
from tandem.qualify.bench import output_tokens
from tandem.qualify.reports import formats
from tandem.qualify.units import parse_span

TANDEM = (sys.executable, "-m", "tandem")


async def bench(flags: Given, traffic: Traffic, folder: Path) -> float:
    """Return the output tokens a second of `tandem bench --agents` on a new server with these flags."""
    formats.make_folder(folder)
    sizes = {
        "--agents": traffic.agents,
        "--turns": ROUNDS,
        "--prompt-tokens": traffic.system_tokens,
        "--turn-tokens": traffic.turn_tokens,
        "--output-tokens": traffic.output_tokens,
    }
    async with running_server(flags, folder / "server.log") as endpoint:
        command = [*TANDEM, "bench", endpoint.base, "--api-key", endpoint.secrets[0], "--out", str(folder)]
        command += [f"{name}={size}" for name, size in sizes.items()]
        await asyncio.to_thread(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    result = formats.load(folder / "agents.json", "agents", AgentsResult)
    return sum(map(output_tokens, result.turns)) / result.seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--duration", default="4m")
    parser.add_argument("--top", type=int, default=3, help="how many of tune's best set-ups to benchmark (3)")
    args, flags = parser.parse_known_args()
    began = time.perf_counter()
    subprocess.run([*TANDEM, "tune", *flags, "--out", str(args.out), "--duration", args.duration], check=True)
    seconds, allowed = time.perf_counter() - began, parse_span(args.duration)
    print(f"tune took {seconds:.0f} s of {allowed:.0f}", flush=True)

    folder = args.out.with_name(f"{args.out.name}.tune")
    progress = formats.load(folder / "progress.json", "tune-progress", Progress)
    assert progress.traffic is not None
    config, order = read_config(str(args.out), launch_parser("tandem serve", "")), ranked(progress.trials)
    chosen = max((trial for trial in order if trial.setup.items() <= config.items()), key=lambda each: len(each.setup))
    given = {name: value for name, value in config.items() if name not in chosen.setup}
    rates = []
    for index, trial in enumerate([chosen, *(each for each in order if each is not chosen)][: args.top]):
        rates.append(asyncio.run(bench(given | trial.setup, progress.traffic, folder / f"bench-{index}")))
        print(f"{label(trial.setup)}: tune {trial.rate:.1f} tok/s, bench {rates[-1]:.1f}", flush=True)
    behind = 1 - rates[0] / max(rates)
    passed = seconds <= allowed and behind <= TIE_SHARE and len(rates) > 1
    print(f"{'PASS' if passed else 'FAIL'}: the chosen set-up is {behind:.1%} behind the fastest of {len(rates)}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
