"""One step's plan, the same for every rank, and the step's output.

Ranks carry out plans strictly in order, and each plan in the order of its fields. So a page, slot or snapshot that
is freed may be handed out again by the very next plan, even while earlier plans are in flight.

A sequence's *position* is how many of its tokens have been through the model. A plan holds chunks or decodes, never
both: decode rows then always meet the same kernels, and their results are batch-invariant.
"""

from enum import IntEnum

from msgspec import Struct, field

from tandem.contracts.request import Logprobs, Sampling

PAGE_TOKENS = 64
MAX_TAIL_TOKENS = 8
"""A prompt's last tokens, up to this many after its last boundary, run as a decode."""


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_TOKENS)


class Capacity(Struct, frozen=True):
    """The pools that the scheduler hands out and every rank allocates. Each is numbered from 0."""

    max_model_len: int
    max_num_seqs: int
    max_chunk_tokens: int
    """The most tokens in one plan's chunks."""
    slots: int
    """`max_num_seqs`, and one for the canary."""
    pages: int
    """Includes one for the canary."""
    snapshots: int
    host_pages: int
    host_snapshots: int
    needs_snapshots: bool
    """False when KV pages are all the state there is (no DeltaNet layer, no drafter): any prefix is then a hit."""
    depths: tuple[int, ...]
    """The values that `StepPlan.depth` may take, ascending: (0,) without a drafter, (K,) when the user fixed it."""
    max_copy_tokens: int
    decode_shapes: tuple[tuple[int, int], ...]
    """The (sequences, width) of every decode step that is prepared. A plan's decodes must fit inside one of them.
    There is always one with `max_num_seqs` sequences and width `depths[0] + 1`."""
    draft_vocab_size: int = field(name="shortlist_rows")
    """Rows of the draft head; 0 without a drafter."""
    prefill_graph_rows: tuple[int, ...] = ()
    """Ascending. A prefill of up to the last is padded to one of these, and replays a graph."""

    @property
    def max_query_len(self) -> int:
        return max(query_len for _, query_len in self.decode_shapes)

    def widest_decode(self, sequences: int) -> int:
        return max(query_len for count, query_len in self.decode_shapes if count >= sequences)

    def depths_for(self, sequences: int) -> list[int]:
        """The depths whose drafts a step of this many sequences could verify."""
        return [depth for depth in self.depths if depth < self.widest_decode(sequences)]


class CopyKind(IntEnum):
    COPY_PAGE = 0
    SAVE = 1
    """Slot to snapshot."""
    RESTORE = 2
    """Snapshot to slot."""
    PAGE_TO_HOST = 3
    PAGE_FROM_HOST = 4
    SNAPSHOT_TO_HOST = 5
    SNAPSHOT_FROM_HOST = 6


class CacheCopy(Struct, frozen=True, array_like=True):
    kind: CopyKind
    source: int
    target: int
    position: int = 0
    """For SAVE and RESTORE. SAVE needs the slot's position exactly: where its last chunk ended, or its last
    decode's start plus the tokens known and the drafts accepted."""


class Admission(Struct, frozen=True):
    """A slot gets a new owner: for a new request, and again after preemption or a restart."""

    slot: int
    sampling: Sampling
    prompt_length: int
    max_len: int
    """Prompt length plus `max_tokens`. No token is produced past it; positions from `max_len - 1` on need no page."""
    history: list[int] = []
    """The prompt and the output so far. Only needed when `sampling.penalizes`."""
    images: list[tuple[int, int, int]] = []
    """(start, rows, columns) of every image in the prompt, cached or not."""


class PageTableUpdate(Struct, frozen=True, array_like=True):
    """Entries `first`, `first + 1`, ... of a slot's page table."""

    slot: int
    first: int
    pages: list[int]


class Chunk(Struct, frozen=True):
    """Known tokens to run without sampling. Never a sequence's last token, and never after one of its decodes.

    At `start` 0 the slot's old state is ignored.
    """

    slot: int
    start: int
    tokens: list[int]
    pixels: dict[int, bytes] = {}
    """By index in `Admission.images`: each image that this chunk is the first to touch since the admission."""
    logprobs: int | None = None
    next_token: int = 0
    """With `logprobs`, each position scores the token after it; this is the one after the chunk."""


class Decode(Struct, frozen=True, array_like=True):
    """A few tokens that end in sampling. It needs pages for its own positions and `StepPlan.depth + 1` more.

    *Host-fed* (`tokens` not empty): the host knows the position. `tokens` are the sequence's remaining known tokens
    (at least one, no image placeholder), then `drafts` guesses from anywhere.

    *Device-fed* (`tokens` empty; only with one pipeline stage): goes on from the slot's previous decode, which may
    still be in flight, with the token that it sampled and the first `drafts` of its drafts. If that decode met a stop
    token or `max_len`, or was not finite, this one changes nothing and returns no tokens.

    Ranks drop drafts that would pass `max_len`.
    """

    slot: int
    drafts: int
    start: int = 0
    tokens: list[int] = []
    masks: list[bytes | None] = []
    """For a host-fed decode: nothing, or `drafts + 1` masks as `Constraint.masks` makes them."""

    @property
    def query_len(self) -> int:
        return len(self.tokens) or self.drafts + 1


class StepPlan(Struct, frozen=True, tag=True, omit_defaults=True):
    step: int
    cache_copies: list[CacheCopy] = []
    admissions: list[Admission] = []
    page_table_updates: list[PageTableUpdate] = []
    draft_vocab: list[tuple[int, int]] = []
    """(row, token): rows of the draft head to replace. It starts as `initial_draft_vocab` says."""
    chunks: list[Chunk] = []
    decodes: list[Decode] = []
    depth: int = 0
    """How many drafts the drafter makes for each decode's next step."""
    masks_follow: bool = False
    """Ranks run the layers, and then wait for `StepMasks` before they sample. Only with one pipeline stage."""
    verify_weights: bool = False
    """Every rank checks its weights against the checksum taken at loading, and fails if they differ."""


class StepMasks(Struct, frozen=True, tag=True):
    """The grammar masks of a plan's device-fed decodes, which depend on the result of the step before."""

    masks: list[list[bytes | None]]
    """For each decode, as in `Decode.masks`; rows after a draft that the grammar refuses need none."""


class SeqOutput(Struct, frozen=True, array_like=True):
    """Of one chunk or decode."""

    finite: bool
    """False: the slot's state and the pages that this span wrote are non-finite, and there are no tokens."""
    tokens: list[int] = []
    """The accepted drafts, then one more. Cut after a stop token."""
    drafts: list[int] = []
    logprobs: list[Logprobs] = []


class StepOutput(Struct, frozen=True, tag=True):
    """One for every plan, in order, from each rank of the last stage."""

    step: int
    outputs: list[SeqOutput]


def initial_draft_vocab(vocab_size: int, rows: int) -> list[int]:
    """The tokens of the draft head's first rows; a quarter of the rows stay free for tokens met while serving.

    Byte-pair vocabularies number tokens roughly by frequency, and keep their control tokens at the very end.
    """
    if vocab_size <= rows:
        return list(range(vocab_size))
    control = min(512, rows // 8)
    return [*range(rows * 3 // 4 - control), *range(vocab_size - control, vocab_size)]
