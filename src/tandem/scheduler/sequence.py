"""A request in the scheduler. A Sequence outlives preemptions and restarts; a RunningSequence is one stay in a slot."""

import hashlib
import time
from array import array
from dataclasses import dataclass, field
from typing import Any

from tandem.contracts.request import Logprobs, Request
from tandem.contracts.step import MAX_TAIL_TOKENS
from tandem.scheduler.cache.snapshot_pool import Retention
from tandem.scheduler.grammar import GrammarRunner
from tandem.scheduler.spec.ngram import NgramProposer


class Sequence:
    def __init__(self, request: Request, reader: Any = None) -> None:
        self.request = request
        self.reader = reader
        """Whoever gets the updates. The scheduler never looks inside."""
        self.tokens = request.prompt if isinstance(request.prompt, list) else list(request.prompt)
        """The prompt's own list, which all its choices share, until the first token is added."""
        self.keys = _cache_keys(request)
        self.prompt_length = len(self.tokens)
        self.max_len = self.prompt_length + request.max_tokens
        self.stop_tokens = frozenset(request.sampling.stop_token_ids)
        self.grammar = GrammarRunner(request.constraint, self.prompt_length) if request.constraint else None
        self.ngram = NgramProposer(self.max_len)
        self.order = (request.priority, time.perf_counter_ns())
        self.seq: RunningSequence | None = None
        self.finished = False

        self.scheduled_at = 0.0
        self.cached_tokens = 0
        self.waits_for_prefix: tuple[RunningSequence, int] | None = None
        """Another request that is computing this one's prefix, and that prefix's length."""
        self.corrupted = False
        """It has met a non-finite step, so it keeps away from the cache and gets no third try."""
        self.crash_score = 0
        self.cleared_at = 0
        """The crash score is cleared on reaching this position."""

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs is not None and not self.has_output

    def extend(self, tokens: list[int]) -> None:
        if self.tokens is self.request.prompt:
            self.tokens = self.tokens.copy()
        self.tokens += tokens
        self.keys.extend(tokens)

    def tail_start(self, max_query_len: int) -> int:
        """Where chunks end and the first decode starts.

        The two use different kernels, so this depends on the request alone, never on the cache or the batch.
        """
        last = len(self.tokens) - 1
        if self.has_output or self.scores_prompt or not self.request.boundaries:
            return last
        boundary = self.request.boundaries[-1]
        short = 0 <= last - boundary < min(MAX_TAIL_TOKENS, max_query_len)
        return boundary if short and all(image.stop <= boundary for image in self.request.images) else last


@dataclass(eq=False)
class RunningSequence:
    sequence: Sequence
    slot: int
    pages: list[int]
    start: int
    """How many tokens came from the cache."""
    tail_start: int
    snapshot_points: dict[int, Retention]
    """Positions ahead where a chunk must end, so that the state there can be cached."""
    pending_snapshots: set[int] = field(init=False)
    """Snapshot points that have not reached the cache yet."""
    num_scheduled: int = field(init=False)
    """Where the last planned chunk ends."""
    num_computed: int = field(init=False)
    """The position, as far as results have come back."""
    non_finite: bool = False
    last_step: int = -1
    images_sent: int = 0
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    decoding: bool = False
    decodes_in_flight: int = 0
    tokens_in_flight: int = 0
    """The most tokens that the decodes in flight can produce."""
    depth: int = 0
    """How many drafts the last planned decode makes."""
    drafts: list[int] = field(default_factory=list)
    """Of the last decode that came back."""

    def __post_init__(self) -> None:
        self.num_scheduled = self.num_computed = self.start
        self.pending_snapshots = set(self.snapshot_points)

    @property
    def prefilling(self) -> bool:
        return self.num_scheduled < self.tail_start

    @property
    def released(self) -> bool:
        return self.sequence.seq is not self


def _cache_keys(request: Request) -> "array[int]":
    """The tokens, with each image's placeholders replaced by a negative number that stands for its pixels."""
    keys = array("q", request.prompt)
    for image in request.images:
        digest = hashlib.blake2b(b"%d %d " % (image.rows, image.columns) + image.digest, digest_size=8).digest()
        key = -1 - (int.from_bytes(digest, "little") >> 1)
        keys[image.start : image.stop] = array("q", [key]) * (image.stop - image.start)
    return keys
