"""Defines what a caller asks of the engine, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

MAX_LOGPROBS = 20
"""The most alternatives that a request may ask for at each token."""

FinishReason = Literal["stop", "length", "abort", "error"]
DraftSource = Literal["drafter", "copy", "grammar"]
"""Where drafts come from: the MTP head or a draft model, an earlier part of the context, or a grammar's forced text."""
GREEDY_BELOW = 1e-5
"""A temperature or top-p under this means greedy decoding."""


@dataclass(frozen=True)
class Sampling:
    """The settings by which a request's tokens are chosen from the model's logits."""

    seed: int = 0
    """Any 64-bit integer, signed or not. The noise at a position depends on this, the position and the token alone."""
    temperature: float = 0.0
    top_k: int = 0
    """0 turns top-k off."""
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
    """One image in a prompt, resized for the vision tower."""

    start: int
    """Index in the prompt of the first of its `rows * columns` placeholder tokens."""
    rows: int
    columns: int
    digest: bytes
    """A hash of the image's size and pixels."""
    pixels: bytes = field(repr=False)
    """RGB uint8 [rows * p, columns * p, 3], where p is the patch size times the merge size."""

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns


class Constraint(Protocol):
    """Limits which tokens may come next: a grammar, or a thinking budget. Two threads never use it at once."""

    def advance(self, tokens: Sequence[int]) -> None:
        """Take tokens that the model has produced. Raises RequestError if it cannot go on."""

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        """Return the tokens allowed after drafts[:0], drafts[:1], and so on. The list ends at a refused draft.

        A mask is ceil(vocab / 32) little-endian 32-bit words, bit t set when token t is allowed. None allows all.
        The constraint is left as it was.
        """

    def forced_tokens(self) -> list[int]:
        """Return the usual tokens for the text that must come next, if any. The scheduler uses them as drafts."""

    def free_tokens(self) -> int:
        """Return how many further tokens are certain to need no mask, whichever tokens they are."""


class EchoCheck(Protocol):
    """Predicts whether an answer's tokens will be the same in a later prompt that holds the answer."""

    def still_matches(self, tokens: Sequence[int]) -> bool:
        """Take the answer's next tokens. Returns True if the echo is expected to start with all tokens so far."""


@dataclass
class Progress:
    """The state of a request's prefill, for the log. The scheduler writes it, and any thread may read it."""

    scheduled_at: float = 0.0
    cached_tokens: int = 0
    diverges_at: int | None = None
    """The first position at which the prompt differs from the most similar cached prompt. None if the prompt only
    extends a cached one."""
    position: int = 0
    updated_at: float = 0.0


@dataclass(frozen=True)
class Request:
    """One answer to generate, in tokens. A chat request with several choices becomes several of these."""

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
    """A lower value is served first."""
    continued_tokens: int = 0
    """How many of the prompt's last tokens are the answer so far, if this request continues an answer. Penalties count
    those tokens as output, and a draining engine still admits the request."""
    echo: EchoCheck | None = field(default=None, compare=False, repr=False)
    """With this check, the scheduler keeps a snapshot inside the answer, from before its echo would differ."""
    progress: Progress = field(default_factory=Progress, compare=False, repr=False)


@dataclass(frozen=True)
class Logprobs:
    """Log-probabilities at one position, from the model's own distribution: before penalties, bias and temperature."""

    chosen: float
    top: tuple[tuple[int, float], ...]


class DraftCount(NamedTuple):
    """How many drafts of one source a step verified for a request, and how many of them it accepted."""

    source: DraftSource
    drafted: int
    accepted: int


@dataclass(frozen=True)
class Update:
    """What one step has added to a request's answer. A stop token is included, as the last of `tokens`."""

    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprobs, ...] = ()
    prompt_logprobs: tuple[Logprobs, ...] = ()
    """The scores of prompt[1:]. They all come in the first update."""
    draft_counts: tuple[DraftCount, ...] = ()
    cached_tokens: int = 0
    scheduled_at: float = 0.0
    """time.perf_counter() when the request left the queue."""
    finish_reason: FinishReason | None = None
    error: str | None = None

    @property
    def drafted(self) -> int:
        return sum(count.drafted for count in self.draft_counts)

    @property
    def accepted(self) -> int:
        """Return how many of the first `tokens` were drafts."""
        return sum(count.accepted for count in self.draft_counts)
