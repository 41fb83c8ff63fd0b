"""What a caller asks of the engine, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

FinishReason = Literal["stop", "length", "abort", "error"]
GREEDY_BELOW = 1e-5
"""A temperature or top-p under this means greedy decoding."""


@dataclass(frozen=True)
class Sampling:
    seed: int = 0
    """Any 64-bit integer, signed or not. The noise at a position depends on this, the position and the token alone."""
    temperature: float = 0.0
    top_k: int = 0
    """0 is off."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    """Every token that ends the answer, end-of-sequence tokens included unless they are to be ignored."""
    min_tokens: int = 0
    logprobs: int | None = None
    """How many alternatives to report beside each sampled token; None reports nothing."""

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty) or self.repetition_penalty != 1.0


@dataclass(frozen=True)
class Image:
    start: int
    """Index in the prompt of the first of its `rows * columns` placeholder tokens."""
    rows: int
    columns: int
    digest: bytes
    """Of its size and pixels."""
    pixels: bytes = field(repr=False)
    """RGB uint8 [rows * p, columns * p, 3], where p is the patch size times the merge size."""

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns


class Constraint(Protocol):
    """Limits which tokens may come next: a grammar, a thinking budget. Never used by two threads at once."""

    def advance(self, tokens: Sequence[int]) -> None:
        """Take tokens that the model has produced. Raises RequestError if it cannot go on."""

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        """The tokens allowed after each of drafts[:0], drafts[:1], ...; stops early at a draft that is not allowed.

        A mask is ceil(vocab / 32) little-endian 32-bit words, bit t set when token t is allowed. None allows all.
        The constraint is left as it was.
        """

    def forced_tokens(self) -> list[int]:
        """The usual spelling of the text that must come next, if any. It serves as drafts."""

    def free_tokens(self) -> int:
        """How many further tokens are certain to need no mask, whatever they turn out to be."""


@dataclass
class Progress:
    """How far a request's prefill is, for people. The scheduler writes it, and any thread may read it."""

    scheduled_at: float = 0.0
    cached_tokens: int = 0
    parted_at: int | None = None
    """Where the prompt leaves the most similar one in the cache. None if it only adds to it."""
    position: int = 0
    updated_at: float = 0.0


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    """At least 1, and `len(prompt) + max_tokens` is at most the engine's `max_model_len`."""
    sampling: Sampling = Sampling()
    images: tuple[Image, ...] = ()
    boundaries: tuple[int, ...] = ()
    """Ascending prompt lengths that later prompts are likely to share: the end of the system message, the start
    of the last user turn, the end of the last message. The scheduler keeps snapshots there."""
    cache_salt: str = ""
    prompt_logprobs: int | None = None
    constraint: Constraint | None = None
    priority: int = 0
    """Lower goes first."""
    progress: Progress = field(default_factory=Progress, compare=False, repr=False)


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own distribution, before penalties, bias and temperature."""

    chosen: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Update:
    """News of one request. A stop token is included as the last of `tokens`."""

    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprobs, ...] = ()
    prompt_logprobs: tuple[Logprobs, ...] = ()
    """For prompt[1:], whole, in the first update."""
    drafted: int = 0
    accepted: int = 0
    """The first `accepted` of `tokens` were drafts."""
    cached_tokens: int = 0
    scheduled_at: float = 0.0
    """time.perf_counter() when the request left the queue."""
    finish_reason: FinishReason | None = None
    error: str | None = None
