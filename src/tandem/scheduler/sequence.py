"""Holds the scheduler's state for one request.

A `Sequence` lasts as long as the request, through preemptions and restarts. A `RunningSequence` lasts for one stay in
a slot. They are separate because a step in flight can outlast the stay for which it was planned.
"""

import hashlib
import time
from array import array
from dataclasses import dataclass, field
from typing import Any

from tandem.contracts.request import Logprobs, Request
from tandem.contracts.step import MAX_TAIL_TOKENS
from tandem.scheduler.cache.snapshot_pool import Retention, Snapshot
from tandem.scheduler.grammar import GrammarRunner
from tandem.scheduler.spec.policy import DraftPolicy


class Sequence:
    """A request and its tokens so far. It holds nothing on the ranks, so any replica can compute it again."""

    def __init__(self, request: Request, reader: Any = None) -> None:
        self.request = request
        self.reader = reader
        """The receiver of the sequence's updates. The scheduler does not use it."""
        self.tokens = request.prompt if isinstance(request.prompt, list) else list(request.prompt)
        """The prompt and the output. Until the first output token this is the prompt's own list, which the request's
        choices share."""
        self.keys = _cache_keys(request)
        """The tokens as the prefix cache compares them."""
        self.prompt_length = len(self.tokens)
        self.max_len = self.prompt_length + request.max_tokens
        self.stop_tokens = frozenset(request.sampling.stop_token_ids)
        self.grammar = GrammarRunner(request.constraint, self.prompt_length) if request.constraint else None
        self.draft_policy = DraftPolicy(self.max_len)
        self.order = (request.priority, time.perf_counter_ns())
        """The key by which sequences are served: priority, then arrival."""
        self.finished = False

        self.scheduled_at = 0.0
        """When the sequence was first admitted."""
        self.cached_tokens = 0
        self.waits_for_prefix: tuple[RunningSequence, int] | None = None
        """Another request that is computing this request's prefix, and the length of that prefix."""
        self.times_overtaken = 0
        """How many later requests were admitted while this one was the first that waited for pages."""
        self.echo_checked = self.prompt_length
        """How many of `tokens` the request's echo check has seen, counting the prompt."""
        self.corrupted = False
        """A step has given this sequence non-finite values. It no longer uses the cache, and fails if that recurs."""
        self.predates_reset = False
        """The prefix cache was reset while this sequence was open, so the sequence no longer uses the cache."""
        self.crash_score = 0
        """Rises each time that the workers crash in a step with this sequence. A high score isolates or fails it."""
        self.clear_crash_score_at = 0
        """The position, past the last crash, at which the crash score returns to 0."""

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        """Return whether the prompt's log-probabilities are still to be computed."""
        return self.request.prompt_logprobs is not None and not self.has_output

    def extend(self, tokens: list[int]) -> None:
        if self.tokens is self.request.prompt:
            self.tokens = self.tokens.copy()
        self.tokens += tokens
        self.keys.extend(tokens)

    def echo_matches(self, length: int) -> bool:
        """Tell whether the next turn's prompt is expected to start with the first `length` tokens."""
        if self.request.echo is None:
            return False
        new_tokens, self.echo_checked = self.tokens[self.echo_checked : length], length
        return self.request.echo.still_matches(new_tokens)

    def tail_start(self, max_query_len: int) -> int:
        """Return the position at which the chunks end and the first decode starts.

        A chat prompt ends a few tokens after its last boundary, where a chunk must end. The first decode takes those
        tokens, which saves a pass over the weights. Chunks and decodes use different kernels, so the position depends
        on the request alone, never on the cache or on other requests.
        """
        last = len(self.tokens) - 1
        if self.has_output or self.scores_prompt or not self.request.boundaries:
            return last
        boundary = self.request.boundaries[-1]
        is_short = 0 <= last - boundary < min(MAX_TAIL_TOKENS, max_query_len)
        if is_short and all(image.stop <= boundary for image in self.request.images):
            return boundary
        return last


@dataclass(eq=False)
class RunningSequence:
    """One stay of a sequence in a slot: the pages that it holds, and how far it has been planned and computed."""

    sequence: Sequence
    slot: int
    pages: list[int]
    start: int
    """How many tokens came from the cache."""
    tail_start: int
    snapshot_points: dict[int, Retention]
    """The positions ahead at which a chunk must end, so that the state there can be cached."""
    pending_snapshots: set[int] = field(init=False)
    """The snapshot points that have not reached the cache yet."""
    num_scheduled: int = field(init=False)
    """Where the last planned chunk ends."""
    num_computed: int = field(init=False)
    """The sequence's position, by the results that have come back."""
    released: bool = False
    """The stay has ended. The tokens of its decodes that are still in flight will be ignored."""
    non_finite: bool = False
    last_step: int = -1
    images_sent: int = 0
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    decoding: bool = False
    """The first decode has been planned."""
    decodes_in_flight: int = 0
    tokens_in_flight: int = 0
    """The most tokens that the decodes in flight can produce."""
    depth: int = 0
    """How many drafts the drafter makes in the last planned decode."""
    drafts: list[int] = field(default_factory=list)
    """The drafter's drafts from the last decode that came back."""
    midway_at: int | None = None
    """The position from which the midway snapshot is due to move forward. None if the sequence takes none."""
    midway: Snapshot | None = None

    def __post_init__(self) -> None:
        self.num_scheduled = self.num_computed = self.start
        self.pending_snapshots = set(self.snapshot_points)

    @property
    def midway_is_due(self) -> bool:
        return self.midway_at is not None and self.num_computed >= self.midway_at

    @property
    def prefilling(self) -> bool:
        """Return whether chunks remain to be planned."""
        return self.num_scheduled < self.tail_start


def _cache_keys(request: Request) -> "array[int]":
    """Return the prompt's tokens, with each image's placeholders replaced by a negative hash of its pixels."""
    keys = array("q", request.prompt)
    for image in request.images:
        digest = hashlib.blake2b(b"%d %d " % (image.rows, image.columns) + image.digest, digest_size=8).digest()
        key = -1 - (int.from_bytes(digest, "little") >> 1)
        keys[image.start : image.stop] = array("q", [key]) * (image.stop - image.start)
    return keys
