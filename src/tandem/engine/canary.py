"""The canary: a fixed, short request that must give the same result as it gave at start-up.

It runs through the live graphs, links and drafter, so it finds workers that compute wrongly without any error.
"""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass

from tandem.contracts.deployment import Deployment
from tandem.contracts.request import Sampling
from tandem.contracts.step import Admission, Chunk, Decode, PageTableUpdate, SeqOutput, StepPlan

TOLERANCE = 1e-3
_PROMPT_TOKENS = 24
_MAX_POSITIONS = 48

Probe = Generator[StepPlan, list[SeqOutput], "ProbeOutput | None"]
"""Yields plans and is sent their outputs. Returns None if one of them was not finite."""


@dataclass(frozen=True)
class CanaryResult:
    """The outcome of one run of the canary. `problem` is None if the run passed."""

    problem: str | None
    non_finite: bool


@dataclass(frozen=True)
class ProbeOutput:
    """The numbers from one run that are compared with those of the first run."""

    logprobs: tuple[float, ...]
    drafts: tuple[int, ...]

    def difference(self, baseline: "ProbeOutput") -> str | None:
        pairs = zip(self.logprobs, baseline.logprobs, strict=True)
        drift = max(0.0 if now == then else abs(now - then) for now, then in pairs)
        if drift > TOLERANCE:
            return f"its log-probabilities moved by {drift:.3g}"
        return "its drafts changed" if self.drafts != baseline.drafts else None


class Canary:
    """Runs the probe one plan at a time, and compares its output with the first run's."""

    def __init__(self, deployment: Deployment) -> None:
        self.runs = self.failures = 0
        self.due = math.inf
        """When the next run should start."""
        self._deployment = deployment
        self._baseline: ProbeOutput | None = None
        self._probe: Probe | None = None

    @property
    def running(self) -> bool:
        return self._probe is not None

    def start(self) -> StepPlan:
        self.due, self._probe = math.inf, probe(self._deployment)
        return next(self._probe)

    def advance(self, outputs: list[SeqOutput]) -> StepPlan | CanaryResult:
        """Take the outputs of the last plan. Returns the next plan, or the result once the run has ended."""
        assert self._probe is not None
        try:
            return self._probe.send(outputs)
        except StopIteration as end:
            self._probe = None
            return self._judge(end.value)

    def cancel(self) -> None:
        self.due, self._probe = math.inf, None

    def forget_baseline(self) -> None:
        self._baseline = None

    def _judge(self, result: ProbeOutput | None) -> CanaryResult:
        self.runs += 1
        baseline = self._baseline = self._baseline or result
        problem = result.difference(baseline) if result and baseline else "it met non-finite values"
        if problem:
            self.failures += 1
        else:
            self.due = time.perf_counter() + (self._deployment.settings.canary_interval or math.inf)
        return CanaryResult(problem, non_finite=result is None)


def probe(deployment: Deployment) -> Probe:
    """Yield the canary's plans. They have the same shapes every time and run alone, so they always round alike."""
    capacity, vocab_size = deployment.capacity, deployment.config.vocab_size
    slot, page = capacity.slots - 1, capacity.pages - 1
    max_len = min(_MAX_POSITIONS, capacity.max_model_len)
    depth = capacity.depths[-1]
    length = max(min(_PROMPT_TOKENS, capacity.max_chunk_tokens + 1, max_len - 2), 1)
    # From the front of the vocabulary, which has no control tokens.
    prompt = [(37 + 101 * index) % min(vocab_size // 2, 20_000) for index in range(length)]

    outputs = yield StepPlan(
        0,
        admissions=[Admission(slot, Sampling(logprobs=min(5, vocab_size)), length, max_len)],
        page_table_updates=[PageTableUpdate(slot, 0, [page])],
        chunks=[Chunk(slot, 0, prompt[:-1])] if length > 1 else [],
        verify_weights=True,
    )
    if not all(output.finite for output in outputs):
        return None
    (first,) = yield StepPlan(0, decodes=[Decode(slot, 0, length - 1, prompt[-1:])], depth=depth)
    decoded = [first]
    if first.finite and length + 1 < max_len:
        if deployment.pp_size == 1:
            decode = Decode(slot, depth)
        else:
            decode = Decode(slot, len(first.drafts), length, first.tokens + first.drafts)
        decoded += yield StepPlan(0, decodes=[decode], depth=depth)
    if not all(output.finite for output in decoded):
        return None

    # Only each step's first row is compared. Later rows depend on drafts, whose vocabulary changes with traffic.
    rows = [output.logprobs[0] for output in decoded]
    logprobs = tuple(value for row in rows for value in (row.chosen, *(value for _, value in row.top)))
    fixed_drafts = tuple(first.drafts) if capacity.draft_vocab_size >= vocab_size else ()
    return None if any(map(math.isnan, logprobs)) else ProbeOutput(logprobs, fixed_drafts)
