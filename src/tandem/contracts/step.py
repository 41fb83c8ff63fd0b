"""Defines the plan that the scheduler sends to every rank for one step, and the output that comes back.

Ranks carry out plans strictly in order, and each plan in the order of its fields. So the very next plan may hand out a
page, slot or snapshot that was just freed, even while earlier plans are in flight.

A sequence's *position* is how many of its tokens have been through the model. A plan holds prefill chunks or decodes,
never both, so a prompt that arrives does not change which kernels a decode runs. The number of rows in the step can
change them: docs/performance.md says where results are batch-invariant.
"""

from enum import IntEnum

from msgspec import Struct

from tandem.contracts.request import Logprobs, Sampling

PAGE_TOKENS = 64
"""How many positions one page of the KV cache holds."""
GDN_BLOCK = 64
"""How many tokens the chunked delta rule takes at a time. A prompt that is cut on multiples of this number gives the
same results as an uncut prompt."""
OVERLAP_ROWS = 1024
"""The fewest rows at which a prefill under tensor parallel is cut in two, to hide its exchanges behind its compute.
With fewer, reading the weights a second time costs more than that saves."""
MAX_TAIL_TOKENS = 8
"""The longest *tail*. The tail is the end of a prompt that runs as the sequence's first decode, not as a chunk."""
USUAL_COPY_TOKENS = 7
"""How many drafts a copy from the context starts with. Only a copy that keeps being accepted grows longer."""


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_TOKENS)


class DecodeShape(Struct, frozen=True, array_like=True):
    """The size of a decode step for which ranks keep buffers and graphs. A smaller step is padded to the shape."""

    sequences: int
    rows: int
    """The most tokens in the step, over all its sequences."""
    max_query_len: int
    """The most rows that one sequence may have."""

    def holds(self, sequences: int, rows: int, longest: int) -> bool:
        return sequences <= self.sequences and rows <= self.rows and longest <= self.max_query_len


class StepTime(Struct, frozen=True, array_like=True):
    """How long one pipeline stage took at start-up for a full decode step of one shape, at a short context."""

    shape: DecodeShape
    depth: int
    seconds: float


class Capacity(Struct, frozen=True):
    """The sizes of the pools that the scheduler hands out and every rank allocates. Each pool is numbered from 0."""

    max_model_len: int
    max_num_seqs: int
    max_chunk_tokens: int
    """The most tokens in one plan's chunks."""
    slots: int
    """`max_num_seqs`, and one for the canary."""
    pages: int
    """Includes one page for the canary."""
    snapshots: int
    host_pages: int
    host_snapshots: int
    needs_snapshots: bool
    """False when KV pages are the only state (no DeltaNet layer, no drafter). Any cached prefix is then a hit."""
    depths: tuple[int, ...]
    """The values that `StepPlan.depth` may take, ascending: (0,) without a drafter, (K,) when the user fixed K."""
    max_copy_tokens: int
    """The most drafts that are copied from the context for one step. 0 turns copying off."""
    decode_shapes: tuple[DecodeShape, ...]
    """Ascending by rows, then by sequences. A plan's decodes must fit one shape. One shape always holds `max_num_seqs`
    sequences with `depths[0]` drafts each."""
    draft_vocab_size: int
    """How many tokens the draft head scores; 0 without a drafter."""
    prefill_graph_rows: tuple[int, ...] = ()
    """The sizes of the prefill graphs, ascending. A prefill that fits is padded to the next size."""

    @property
    def max_query_len(self) -> int:
        """Return the most rows that one sequence can have in any decode step."""
        return max(shape.max_query_len for shape in self.decode_shapes)

    @property
    def speculates(self) -> bool:
        """Return whether any source of drafts is on."""
        return self.depths[-1] > 0 or self.max_copy_tokens > 0

    def shape_for(self, query_lens: list[int]) -> DecodeShape | None:
        """Return the smallest shape that holds decodes with these numbers of rows, or None if no shape does."""
        size = len(query_lens), sum(query_lens), max(query_lens)
        return next((shape for shape in self.decode_shapes if shape.holds(*size)), None)

    def depths_for(self, sequences: int) -> tuple[int, ...]:
        """Return the depths that a step of this many sequences may ask for.

        If no shape has a second row for each of the sequences, their drafts could not be verified, so none are made.
        """
        if any(shape.holds(sequences, 2 * sequences, 2) for shape in self.decode_shapes):
            return self.depths
        return self.depths[:1]


class CopyKind(IntEnum):
    """What a `CacheCopy` copies, and in which direction."""

    COPY_PAGE = 0
    SAVE = 1
    """From a slot to a snapshot."""
    RESTORE = 2
    """From a snapshot to a slot."""
    PAGE_TO_HOST = 3
    PAGE_FROM_HOST = 4
    SNAPSHOT_TO_HOST = 5
    SNAPSHOT_FROM_HOST = 6


class CacheCopy(Struct, frozen=True, array_like=True):
    """One copy that the prefix cache orders. `source` and `target` are indices in the pools that `kind` names."""

    kind: CopyKind
    source: int
    target: int
    position: int = 0
    """The sequence's position, for SAVE and RESTORE. SAVE needs the slot's exact position: the end of its last chunk,
    or the start of its last decode plus the known tokens and the accepted drafts."""


class Admission(Struct, frozen=True):
    """Gives a slot to a sequence. It is sent for a new request, and again after a preemption or a restart."""

    slot: int
    sampling: Sampling
    prompt_length: int
    max_len: int
    """The prompt's length plus `max_tokens`. No token is produced past this length, so the positions from
    `max_len - 1` on need no page."""
    history: list[int] = []
    """The prompt and the output so far. It is only sent when `sampling.penalizes`."""
    images: list[tuple[int, int, int]] = []
    """(start, rows, columns) of every image in the prompt, cached or not."""
    continued_tokens: int = 0
    """How many of the prompt's last tokens the penalties count as output. See `Request.continued_tokens`."""


class PageTableUpdate(Struct, frozen=True, array_like=True):
    """Sets the entries `first`, `first + 1`, ... of a slot's page table."""

    slot: int
    first: int
    pages: list[int]


class Chunk(Struct, frozen=True):
    """A run of a sequence's known tokens to prefill, without sampling.

    A chunk never holds the sequence's last token, and never follows one of its decodes. A chunk that starts at 0
    ignores the slot's old state.
    """

    slot: int
    start: int
    tokens: list[int]
    pixels: dict[int, bytes] = {}
    """The images that no earlier chunk since the admission has touched, by their index in `Admission.images`."""
    logprobs: int | None = None
    next_token: int = 0
    """The token after the chunk. With `logprobs`, each position scores the token that follows it."""


class Decode(Struct, frozen=True, array_like=True):
    """One sequence's rows in a decode step: known tokens, then drafts to verify. The step samples after them.

    A decode needs pages for its own positions and for `StepPlan.depth + 1` more. Ranks drop drafts that would pass
    the sequence's `max_len`. There are two kinds:

    - *Host-fed* (`tokens` is not empty). The host knows the position. `tokens` are the sequence's remaining known
      tokens (at least one, and no image placeholder), followed by `num_drafts` drafts from any source.
    - *Device-fed* (`tokens` is empty; only with one pipeline stage). This is async scheduling: the decode continues
      the slot's previous decode, which may still be in flight. Its rows are the token that the previous decode sampled
      and the first `num_drafts` of the drafter's drafts. If the previous decode met a stop token, `max_len` or a
      non-finite value, this decode changes nothing and returns no tokens.
    """

    slot: int
    num_drafts: int
    start: int = 0
    tokens: list[int] = []
    masks: list[bytes | None] = []
    """A host-fed decode's grammar masks: none, or `num_drafts + 1` as `Constraint.masks` makes them."""

    @property
    def query_len(self) -> int:
        """Return how many rows the decode has."""
        return len(self.tokens) or self.num_drafts + 1

    @property
    def num_known(self) -> int:
        """Return how many of the rows are not drafts."""
        return self.query_len - self.num_drafts


class StepPlan(Struct, frozen=True, tag=True, omit_defaults=True):
    """Everything that the ranks do in one step: changes to their state, and then one pass through the model."""

    step: int
    cache_copies: list[CacheCopy] = []
    admissions: list[Admission] = []
    page_table_updates: list[PageTableUpdate] = []
    draft_vocab: list[tuple[int, int]] = []
    """(index, token): entries of the draft vocabulary to replace. It starts as `initial_draft_vocab` says."""
    chunks: list[Chunk] = []
    decodes: list[Decode] = []
    depth: int = 0
    """How many drafts the drafter makes for each sequence after sampling. The next step may verify fewer."""
    masks_follow: bool = False
    """Ranks run the layers, and then wait for `StepMasks` before they sample. Only with one pipeline stage."""
    verify_weights: bool = False
    """Every rank compares its weights with the checksum taken at loading, and fails if they differ."""


class StepMasks(Struct, frozen=True, tag=True):
    """The grammar masks of a plan's device-fed decodes. They follow the plan, since they need the previous result."""

    masks: list[list[bytes | None]]
    """One list for each decode, as in `Decode.masks`. Rows after a draft that the grammar refuses need no mask."""


class SeqOutput(Struct, frozen=True, array_like=True):
    """The result of one chunk or one decode."""

    finite: bool
    """False means that the slot's state and the pages just written hold NaN or infinity. There are then no tokens."""
    tokens: list[int] = []
    """The accepted drafts and one more token, cut after a stop token."""
    drafts: list[int] = []
    """The drafter's guesses at the tokens after `tokens`."""
    logprobs: list[Logprobs] = []


class StepOutput(Struct, frozen=True, tag=True):
    """The results of one plan. Each rank of the last stage sends one for every plan, in order."""

    step: int
    outputs: list[SeqOutput]


def initial_draft_vocab(vocab_size: int, size: int) -> list[int]:
    """Return the tokens that a draft vocabulary of `size` starts with. A quarter stays free for tokens met later.

    Byte-pair vocabularies number their tokens roughly by frequency, and keep their control tokens at the very end.
    """
    if vocab_size <= size:
        return list(range(vocab_size))
    control = min(512, size // 8)
    return [*range(size * 3 // 4 - control), *range(vocab_size - control, vocab_size)]
