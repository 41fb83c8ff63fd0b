"""The set-up that the parts of a speed benchmark share, and the measurements that several parts make."""

import argparse
import math
import random
import shlex
import statistics
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.support import client
from benchmarks.support.client import PROMPT
from benchmarks.support.table import python_path, run_apart
from tandem.checkpoint.open import open_config
from tandem.checkpoint.quant_format import quantized_format
from tandem.contracts.components import SCREENED_HEAD
from tandem.contracts.model_config import ModelConfig
from tandem.kernels.gemm import DECODE_ROWS
from tandem.placement.memory_plan import PlannedCard, plan_memory
from tandem.settings import EngineSettings
from tests.support.planting import PROJECT
from tests.support.server import Server, serve

OUTPUT = 589
_SHORTEST = 48
"""`--scale` shortens nothing below this many tokens, so that streams still decode together."""


def absolute_path(text: str) -> Path:
    return Path(text).absolute()


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that every `Bench` reads."""
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies every length, as for a trial on the CPU")
    parser.add_argument("--turns", type=int, default=5, help="Of each real agent")
    parser.add_argument("--flags", type=shlex.split, default=[], help="More flags for Tandem, as in --flags='-q int8'")


@dataclass
class Bench:
    """One model on one card, served by one checkout of Tandem. Every `Bench` makes the same sequence of prompts."""

    options: argparse.Namespace
    model: Path
    bytes_per_second: float | None = None
    """The card's read bandwidth, if it was measured."""
    checkout: Path = PROJECT
    quantization: str | None = None
    profiles: dict[str, list] = field(default_factory=dict)
    """The profiler's rows by title. They are printed after the table."""
    dice: random.Random = field(init=False, default_factory=lambda: random.Random(0))

    @cached_property
    def config(self) -> ModelConfig:
        return open_config(EngineSettings(str(self.model), load_format="dummy")).config

    def tokens(self, count: int) -> int:
        """Return a length under `--scale`."""
        return max(round(count * self.options.scale), min(count, _SHORTEST))

    def prompt(self, length: int) -> list[int]:
        """Return a new random prompt of this length, under `--scale`."""
        return self.dice.choices(range(100, min(self.config.vocab_size, 30_000)), k=self.tokens(length))

    @property
    def serve_flags(self) -> list[object]:
        return ["--devices", self.options.device, *self._quantization_flags]

    @property
    def environment(self) -> dict[str, str]:
        return python_path(self.checkout / "src")

    def serve(self, *flags: object) -> AbstractContextManager[Server]:
        """Start a server with random weights."""
        every = ["--load-format", "dummy", *self.serve_flags, *flags, *self.options.flags]
        return serve(self.model, *every, env=self.environment)

    def apart(self, module: str, *arguments: object) -> Any:
        """Run one of the checkout's own measurements, which drive a rank with no server."""
        every = [self.model, "--device", self.options.device, *self._quantization_flags, *arguments]
        return run_apart(module, *every, checkout=self.checkout)

    def one_stream(self, url: str) -> tuple[float, float]:
        """Return one stream's decode rate and prefill rate at 8K of context, in tokens a second."""
        runs = [client.one(url, self.prompt(PROMPT), self.tokens(OUTPUT)) for _ in range(self.options.repeats)]
        first_token = statistics.median(run.first_token_seconds for run in runs)
        return statistics.median(run.decode_rate for run in runs), self.tokens(PROMPT) / first_token

    def streams(self, url: str, count: int) -> list[client.Stream]:
        """Run this many streams together, at 1K of context."""
        return client.many(url, [self.prompt(900) for _ in range(count)], self.tokens(256))

    def streams_rate(self, url: str, count: int) -> float:
        return statistics.median(client.joint_rate(self.streams(url, count)) for _ in range(self.options.repeats))

    def step_ms(self, url: str, context: int, **fields: object) -> float:
        """Return the time of one stream's step. The repeats share a prompt, so that it is computed only once."""
        prompt = self.prompt(context)
        runs = (client.one(url, prompt, self.tokens(300), **fields) for _ in range(self.options.repeats))
        return 1000 * statistics.median(client.joint_step_seconds([run]) for run in runs)

    def read_ms(self, url: str, streams: int, context: int, drafts: float = 0) -> float:
        """Return the time that the card needs to read a step's bytes, which is the least that the step can take.

        The bytes are the weights, each stream's keys and values, and its recurrent state in and out. Each of MTP's
        drafts adds the drafter's weights, and one layer's keys and values. If the server screens the vocabulary, a
        small step reads the output head in 4 bits.
        """
        assert self.bytes_per_second
        settings = EngineSettings(str(self.model), load_format="dummy", quantization=self.quantization)
        config, delta = self.config, self.config.deltanet
        [rank] = plan_memory(open_config(settings), settings, [PlannedCard("cuda:0", 2**40)], 1, 1).ranks
        total = rank.step_bytes + drafts * rank.draft_bytes
        rows = round(streams * (1 + drafts))
        if rows <= DECODE_ROWS and client.status(url)["kernels"].get(SCREENED_HEAD, "off") != "off":
            head = config.vocab_size, config.hidden_size
            total -= 2 * math.prod(head) - quantized_format("int4", *head).nbytes(*head, "bfloat16")
        if config.moe:
            total += rank.expert_bytes * (config.moe.touched_share(rows) - config.moe.touched_share(1))
        total += streams * (config.layers.count("attention") + drafts) * config.kv_heads * config.head_dim * 4 * context
        if delta:
            state = config.layers.count("deltanet") * delta.value_heads * delta.key_dim * delta.value_dim * 4
            total += streams * 2 * state
        return 1000 * total / self.bytes_per_second

    def share_of_limit(self, url: str, step_ms: float, streams: int, context: int, drafts: int = 0) -> str:
        return f"{self.read_ms(url, streams, self.tokens(context), drafts) / step_ms:.0%} of the limit"

    @property
    def _quantization_flags(self) -> list[str]:
        return ["--quantization", self.quantization] if self.quantization else []
