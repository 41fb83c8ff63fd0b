"""Runs the canary, a fixed, short request that must give the same result as at start-up.

The canary uses the live graphs, links and drafter, so its result shows workers that compute wrongly without any error.
A run that differs is repeated before the workers are blamed, because a restart costs every request its cached state.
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

Probe = Generator[StepPlan, list[SeqOutput], "ProbeOutput"]
"""One run: yields plans and is sent their outputs. Raises `_NonFiniteError` if an output was not finite."""
Check = Generator[StepPlan, list[SeqOutput], "CanaryResult"]
"""As many runs as a verdict needs. That is one run, unless the run differs or there is no baseline yet."""


class _NonFiniteError(Exception):
    """A run met NaN or infinity. That is never a rounding difference, so the run is not repeated."""


@dataclass(frozen=True)
class CanaryResult:
    """The verdict of one check. `problem` is None if the workers may go on serving."""

    problem: str | None = None
    non_finite: bool = False
    unconfirmed: str | None = None
    """A mismatch that two more runs did not repeat. The workers go on serving, but the check was not a clean pass."""


@dataclass(frozen=True)
class ProbeOutput:
    """The numbers from one run that are compared with the baseline's."""

    logprobs: tuple[float, ...]
    drafts: tuple[int, ...]

    def difference(self, baseline: "ProbeOutput") -> str | None:
        pairs = zip(self.logprobs, baseline.logprobs, strict=True)
        drift = max(0.0 if now == then else abs(now - then) for now, then in pairs)
        if drift > TOLERANCE:
            return f"its log-probabilities moved by {drift:.3g}"
        return "its drafts changed" if self.drafts != baseline.drafts else None


class Canary:
    """Runs each check one plan at a time, and compares its output with the baseline from the first check."""

    def __init__(self, deployment: Deployment) -> None:
        self.runs = self.failures = 0
        """The number of checks, and of those that failed."""
        self.due = math.inf
        """When the next check should start."""
        self._deployment = deployment
        self._baseline: ProbeOutput | None = None
        self._check: Check | None = None
        self._last_was_clean = True

    @property
    def running(self) -> bool:
        return self._check is not None

    def start(self) -> StepPlan:
        self.due, self._check = math.inf, self._run_check()
        return next(self._check)

    def advance(self, outputs: list[SeqOutput]) -> StepPlan | CanaryResult:
        """Take the outputs of the last plan. Returns the next plan, or the result once the check has ended."""
        assert self._check is not None
        try:
            return self._check.send(outputs)
        except StopIteration as end:
            return self._finish(end.value)
        except _NonFiniteError:
            return self._finish(CanaryResult("it met non-finite values", non_finite=True))

    def cancel(self) -> None:
        """Drop the running check and any earlier mismatch, because the workers are being replaced."""
        self.due, self._check = math.inf, None
        self._last_was_clean = True

    def forget_baseline(self) -> None:
        self._baseline = None

    def _run_check(self) -> Check:
        deployment = self._deployment
        first = yield from probe(deployment, verify_weights=True)
        expected = self._baseline or first
        if self._baseline is None and deployment.settings.canary_interval:
            # A baseline needs two runs that agree. One wrong run would otherwise fail every later check.
            expected = yield from probe(deployment)
        mismatch = first.difference(expected)
        if mismatch and not self._last_was_clean:
            return CanaryResult(f"{mismatch}, after a mismatch in the previous check")
        if mismatch:
            second = yield from probe(deployment)
            if self._baseline is None and second.difference(expected):
                expected = first  # Either of the baseline's two runs may have been the wrong one.
            if problem := second.difference(expected):
                return CanaryResult(problem)
            third = yield from probe(deployment)
            if problem := third.difference(expected):
                return CanaryResult(problem)
        self._baseline = expected
        return CanaryResult(unconfirmed=mismatch)

    def _finish(self, result: CanaryResult) -> CanaryResult:
        self._check = None
        self._last_was_clean = result.unconfirmed is None
        self.runs += 1
        if result.problem:
            self.failures += 1
        else:
            self.due = time.perf_counter() + (self._deployment.settings.canary_interval or math.inf)
        return result


def probe(deployment: Deployment, verify_weights: bool = False) -> Probe:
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
        verify_weights=verify_weights,
    )
    if not all(output.finite for output in outputs):
        raise _NonFiniteError
    (first,) = yield StepPlan(0, decodes=[Decode(slot, 0, length - 1, prompt[-1:])], depth=depth)
    decoded = [first]
    if first.finite and length + 1 < max_len:
        if deployment.pp_size == 1:
            decode = Decode(slot, depth)
        else:
            decode = Decode(slot, len(first.drafts), length, first.tokens + first.drafts)
        decoded += yield StepPlan(0, decodes=[decode], depth=depth)
    if not all(output.finite for output in decoded):
        raise _NonFiniteError

    # Only each step's first row is compared. Later rows depend on drafts, whose vocabulary changes with traffic.
    rows = [output.logprobs[0] for output in decoded]
    logprobs = tuple(value for row in rows for value in (row.chosen, *(value for _, value in row.top)))
    fixed_drafts = tuple(first.drafts) if capacity.draft_vocab_size >= vocab_size else ()
    if any(map(math.isnan, logprobs)):
        raise _NonFiniteError
    return ProbeOutput(logprobs, fixed_drafts)
