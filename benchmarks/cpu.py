"""Speed without a card, through HTTP in float32: decoding against transformers, and splits over two ranks."""

import argparse
from contextlib import AbstractContextManager
from statistics import median

import psutil
import torch
import transformers

from benchmarks import baseline
from benchmarks.support import client
from benchmarks.support.table import Table
from tests.support.server import Server, serve

DECODE_TARGET = 1.3
PIPELINE_TARGET = 1.5
TENSOR_PARALLEL_TARGET = 1 / 1.3


def on_cpu(model: str, ranks: int, threads: int, split: str = "-pp") -> AbstractContextManager[Server]:
    flags = ["--devices", ",".join(["cpu"] * ranks), split, ranks, "--dtype", "float32", "--no-enable-prefix-caching"]
    flags += ["--num-speculative-tokens", 0]
    return serve(model, *flags, env={"OMP_NUM_THREADS": threads})


def decode_rates(model: str, threads: int, prompt_tokens: int, new_tokens: int, repeats: int) -> tuple[float, float]:
    """Tandem's and transformers'. They take turns, so a change in the machine's load reaches both."""
    torch.set_num_threads(threads)
    cpu = torch.device("cpu")
    torch.manual_seed(0)
    prompt = torch.randint(100, 30_000, (prompt_tokens,)).tolist()  # what `baseline.rates` draws from this seed
    network = baseline.build(model, False, cpu, torch.float32).eval()
    ours, theirs = [], []
    with on_cpu(model, 1, threads) as server:
        client.one(server.url, prompt, 4, temperature=0)
        for _ in range(repeats):
            ours.append(client.one(server.url, prompt, 1 + new_tokens, temperature=0).decode_rate)
            torch.manual_seed(0)
            theirs.append(baseline.rates(network, cpu, prompt_tokens, new_tokens)["decode"])
    return median(ours), median(theirs)


def prefill_rate(model: str, stages: int, prompt: list[int], repeats: int) -> float:
    with on_cpu(model, stages, threads=1) as server:
        client.one(server.url, prompt[:128], 1)
        return len(prompt) / median(client.one(server.url, prompt, 1).first_token_seconds for _ in range(repeats))


def tensor_parallel_rate(model: str, ranks: int, prompt: list[int], new_tokens: int, repeats: int) -> float:
    with on_cpu(model, ranks, threads=1, split="-tp") as server:
        client.one(server.url, prompt, 4)
        return median(client.one(server.url, prompt, 1 + new_tokens).decode_rate for _ in range(repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tp-model", help="One whose heads divide by two, for the row with tensor parallel")
    parser.add_argument("--threads", type=int, default=min(4, psutil.cpu_count(logical=False) or 1), help="To decode")
    parser.add_argument("--prompt-tokens", type=int, default=128, help="The context before decoding")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--prefill-tokens", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=3, help="Each figure is the median of this many runs")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    table = Table("Case", "tok/s", "Baseline", "Baseline tok/s", "Ratio", "Target")

    def report(case: str, rate: float, rival: str, rival_rate: float, target: float) -> None:
        verdict = "met" if rate / rival_rate >= target else "missed"
        table.row(
            case, f"{rate:.1f}", rival, f"{rival_rate:.1f}", f"{rate / rival_rate:.2f}", f"{target:.2f}, {verdict}"
        )

    ours, theirs = decode_rates(
        options.model, options.threads, options.prompt_tokens, options.new_tokens, options.repeats
    )
    case = f"Decode, {options.prompt_tokens:,} in / {options.new_tokens:,} out, {options.threads} thread(s)"
    report(case, ours, f"transformers {transformers.__version__}", theirs, DECODE_TARGET)

    prompt = client.random_prompt(options.prefill_tokens)
    one, two = (prefill_rate(options.model, stages, prompt, options.repeats) for stages in (1, 2))
    report(f"Prefill of {len(prompt):,} tokens, two one-thread stages", two, "one stage", one, PIPELINE_TARGET)

    if options.tp_model:
        prompt = client.random_prompt(options.prompt_tokens, 1000)
        one, two = (
            tensor_parallel_rate(options.tp_model, ranks, prompt, options.new_tokens, options.repeats)
            for ranks in (1, 2)
        )
        report("Decode as TP2, two one-thread ranks", two, "one rank", one, TENSOR_PARALLEL_TARGET)


if __name__ == "__main__":
    main()
