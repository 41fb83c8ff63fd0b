"""A rank made of integers. It obeys plans as the real one does, and asserts everything that they promise.

A sequence's state is a hash of its tokens. Each position's hash is written to its page, and each sampled token
reports the hash as its log-probability, so a wrong page, snapshot or position cannot give a right answer.
"""

import json
import random
from dataclasses import dataclass, field
from functools import partial

from tandem.contracts.disk_cache import entry_file
from tandem.contracts.request import Logprobs
from tandem.contracts.step import PAGE_TOKENS, Admission, Capacity, CopyKind, SeqOutput, StepOutput, initial_draft_vocab
from tandem.placement.decode_shapes import decode_shapes

VOCAB = 512
IMAGE_TOKEN = 511
STOP = 500


def capacity(**changes):
    fields = {
        "max_model_len": 16384,
        "max_num_seqs": 4,
        "max_chunk_tokens": 512,
        "pages": 513,
        "snapshots": 8,
        "host_pages": 0,
        "host_snapshots": 0,
        "needs_snapshots": True,
        "depths": (3,),
        "max_copy_tokens": 0,
        "draft_vocab_size": 128,
    } | changes
    shapes = decode_shapes(fields["max_num_seqs"], fields["depths"], fields["max_copy_tokens"])
    return Capacity(**{"slots": fields["max_num_seqs"] + 1, "decode_shapes": shapes} | fields)


def mix(state, key):
    return (state * 1_000_003 + key + 1) % (2**48 - 59)


def sample(state, last, sampling, mask=None):
    """Mostly counts round a short cycle, so that the output repeats its context."""
    roll = mix(state, sampling.seed) // 7 % 97
    token = STOP if roll == 0 else roll if roll < 4 else (last + 1) % 23
    while mask and not mask[token // 8] >> token % 8 & 1:
        token = (token + 1) % VOCAB
    return token


def answer(request, constraint=None):
    """What a request must produce: (token, hash) pairs. `constraint` is a fresh copy of the request's."""
    keys = list(request.prompt)
    for image in request.images:
        keys[image.start : image.stop] = [sum(image.pixels) + VOCAB] * (image.stop - image.start)
    state, output = 0, []
    for key in keys:
        state = mix(state, key)
    token = keys[-1]
    while len(output) < request.max_tokens and not (output and token in request.sampling.stop_token_ids):
        token = sample(state, token, request.sampling, constraint.masks([])[0] if constraint else None)
        output.append((token, float(state)))
        state = mix(state, token)
        if constraint:
            constraint.advance([token])
    return output


@dataclass
class Slot:
    admission: Admission
    position: int | None
    state: int | None
    table: list = field(default_factory=list)
    images: dict = field(default_factory=dict)
    sampled: int | None = None
    drafts: list = field(default_factory=list)
    ended: bool = False
    non_finite: bool = False


class SimulatedRank:
    def __init__(self, capacity, stages=1):
        self.capacity = capacity
        self.stages = stages
        self.acceptance = 0.8
        self.acceptance_by_seed = {}
        self.drafts_follow = None
        """An answer from which the drafter takes its drafts, so that it also knows what a grammar allows."""
        self.spoils = lambda admission, position: False
        self.corrupted = False
        """The rank writes wrong state to the disk cache, in files that read without an error."""
        self.file_bytes = {"kv": 0, "state": 0}
        self.chunk_tokens = 0
        self.draft_vocab = dict(enumerate(initial_draft_vocab(VOCAB, capacity.draft_vocab_size)))
        self._random = random.Random(0)
        self._slots = {}
        self._pages = [[None] * PAGE_TOKENS for _ in range(capacity.pages)]
        self._host_pages = [None] * capacity.host_pages
        self._snapshots = [None] * capacity.snapshots
        self._host_snapshots = [None] * capacity.host_snapshots

    def run(self, plan, late=None):
        capacity = self.capacity
        assert plan.masks_follow == bool(late)
        assert not (plan.chunks and plan.decodes)
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= capacity.max_chunk_tokens
        slots = [span.slot for span in plan.chunks + plan.decodes]
        assert len(set(slots)) == len(slots)
        if plan.decodes:
            shape = capacity.shape_for([decode.query_len for decode in plan.decodes])
            assert shape and plan.depth in capacity.depths_for(shape.sequences)
        restored = {}
        for copy in plan.cache_copies:
            self._transfer(copy, restored)
        for admission in plan.admissions:
            assert 0 <= admission.slot < capacity.slots and admission.max_len <= capacity.max_model_len
            self._slots[admission.slot] = Slot(admission, *restored.pop(admission.slot, (None, None)))
        assert not restored
        for run in plan.page_table_updates:
            table = self._slots[run.slot].table
            assert run.first == len(table)
            table += run.pages
        for row, token in plan.draft_vocab:
            assert 0 <= row < capacity.draft_vocab_size and 0 <= token < VOCAB
            self.draft_vocab[row] = token
        outputs = [self._chunk(chunk) for chunk in plan.chunks]
        masks = late.masks if late else [[]] * len(plan.decodes)
        outputs += [self._decode(one, plan.depth, own) for one, own in zip(plan.decodes, masks, strict=True)]
        return StepOutput(plan.step, outputs)

    def disk_copies(self, job, rank=0):
        """Yield each entry of a disk job, with a function that reads or writes it."""
        for pool, entries in (
            (self._snapshots, job.snapshots),
            (self._pages, job.pages),
            (self._host_snapshots, job.host_snapshots),
            (self._host_pages, job.host_pages),
        ):
            for entry, index in entries:
                file = entry_file(job.folder, entry, rank, temporary=job.write)
                yield entry, partial(self._write_file if job.write else self._read_file, file, pool, index)

    def _write_file(self, file, pool, index):
        state = pool[index]
        if self.corrupted:
            state = state[::-1]
        file.write_bytes(json.dumps(state).encode().ljust(self.file_bytes[file.name.split(".")[1]]))

    def _read_file(self, file, pool, index):
        pool[index] = json.loads(file.read_bytes())

    def _transfer(self, copy, restored):
        assert copy.source >= 0 and copy.target >= 0
        if copy.kind == CopyKind.SAVE:
            slot = self._slots[copy.source]
            assert slot.non_finite or slot.position == copy.position
            self._snapshots[copy.target] = (slot.position, slot.state)
        elif copy.kind == CopyKind.RESTORE:
            restored[copy.target] = self._snapshots[copy.source]
            assert restored[copy.target][0] == copy.position
        else:
            source, target = {
                CopyKind.COPY_PAGE: (self._pages, self._pages),
                CopyKind.PAGE_TO_HOST: (self._pages, self._host_pages),
                CopyKind.PAGE_FROM_HOST: (self._host_pages, self._pages),
                CopyKind.SNAPSHOT_TO_HOST: (self._snapshots, self._host_snapshots),
                CopyKind.SNAPSHOT_FROM_HOST: (self._host_snapshots, self._snapshots),
            }[copy.kind]
            target[copy.target] = list(source[copy.source])

    def _stand_at(self, slot, start):
        written = [entry for page in slot.table for entry in self._pages[page]][:start]
        assert len(written) == start and None not in written, "the context holds a position that nobody wrote"
        state = 0
        for key, entry in written:
            state = mix(state, key)
            assert entry == state, "the context mixes pages of different prefixes"
        if start == 0 or (slot.position is None and not self.capacity.needs_snapshots):
            slot.position, slot.state = start, state
        assert (slot.position, slot.state) == (start, state)

    def _write(self, slot, position, entry):
        if position < slot.admission.max_len - 1:
            self._pages[slot.table[position // PAGE_TOKENS]][position % PAGE_TOKENS] = entry

    def _advance(self, slot, key):
        slot.state = mix(slot.state, key)
        self._write(slot, slot.position, (key, slot.state))
        slot.position += 1

    def _recompute_non_finite(self, slot, start, count):
        slot.non_finite = slot.non_finite or any(self.spoils(slot.admission, at) for at in range(start, start + count))
        if slot.non_finite:
            slot.state, slot.ended = None, True
            for position in range(start, start + count):
                self._write(slot, position, None)
        return slot.non_finite

    def _chunk(self, chunk):
        slot = self._slots[chunk.slot]
        assert chunk.tokens and slot.sampled is None
        assert not slot.images.keys() & chunk.pixels.keys()
        slot.images |= chunk.pixels
        self.chunk_tokens += len(chunk.tokens)
        if self._recompute_non_finite(slot, chunk.start, len(chunk.tokens)):
            return SeqOutput(False)
        self._stand_at(slot, chunk.start)
        scores = []
        for key, following in zip(chunk.tokens, [*chunk.tokens[1:], chunk.next_token], strict=True):
            for index, (start, rows, columns) in enumerate(slot.admission.images):
                if start <= slot.position < start + rows * columns:
                    assert key == IMAGE_TOKEN
                    key = sum(slot.images[index]) + VOCAB
            self._advance(slot, key)
            scores.append(Logprobs(float(following), ()))
        return SeqOutput(True, logprobs=scores if chunk.logprobs is not None else [])

    def _decode(self, decode, depth, late_masks):
        slot = self._slots[decode.slot]
        if decode.tokens:
            assert slot.non_finite or not slot.ended
            start, tokens = decode.start, decode.tokens
            assert IMAGE_TOKEN not in tokens and decode.num_drafts < len(tokens)
            assert len(decode.masks) in (0, decode.num_drafts + 1)
        else:
            assert self.stages == 1 and not decode.masks
            if slot.ended:
                return SeqOutput(True)
            assert slot.sampled is not None and decode.num_drafts <= len(slot.drafts)
            start, tokens = slot.position, [slot.sampled, *slot.drafts[: decode.num_drafts]]
        if self._recompute_non_finite(slot, start, len(tokens)):
            return SeqOutput(False)
        self._stand_at(slot, start)
        for position in range(start, start + len(tokens) + depth + 1):  # Rejected drafts and new ones leave litter.
            self._write(slot, position, None)
        known, drafts = tokens[: len(tokens) - decode.num_drafts], tokens[len(tokens) - decode.num_drafts :]
        for token in known:
            self._advance(slot, token)
        sampling, token, sampled, scores = slot.admission.sampling, known[-1], [], []
        for index, draft in enumerate([*drafts, None]):
            token = sample(slot.state, token, sampling, dict(enumerate(decode.masks or late_masks)).get(index))
            sampled.append(token)
            scores.append(Logprobs(float(slot.state), ()))
            slot.ended = token in sampling.stop_token_ids or slot.position + 1 >= slot.admission.max_len
            if slot.ended or token != draft:
                break
            self._advance(slot, token)
        slot.sampled, slot.drafts, state = token, [], slot.state
        # The canary has the last slot. Its drafts are the same in every run, as they are on a real rank.
        rolls = random.Random(0) if decode.slot == self.capacity.slots - 1 else self._random
        for _ in range(depth):
            state = mix(state, token)
            is_right = rolls.random() < self.acceptance_by_seed.get(sampling.seed, self.acceptance)
            token = sample(state, token, sampling) if is_right else 499
            slot.drafts.append(token)
        if self.drafts_follow:
            slot.drafts = [*self.drafts_follow[slot.position + 1 - slot.admission.prompt_length :], *slot.drafts][
                :depth
            ]
        return SeqOutput(True, sampled, slot.drafts, scores if sampling.logprobs is not None else [])
