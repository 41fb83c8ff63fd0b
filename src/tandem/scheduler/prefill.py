"""Cuts prompts into chunks and packs them into one plan."""

from tandem.contracts.step import Capacity, Chunk
from tandem.scheduler.sequence import RunningSequence

_BLOCK = 64
"""The chunked delta rule's block. Cuts on its multiples leave a prompt's arithmetic as it would be uncut."""
_MIN_PIPELINE_CHUNK = 256
_CHUNKS_PER_STAGE = 4
ATTENTION_PARITY = 65_536
"""About the context at which attention doubles the cost of a token."""
_OLDEST_FIRST_EVERY = 4


class ChunkPlanner:
    def __init__(self, capacity: Capacity, stages: int) -> None:
        self._max_tokens = capacity.max_chunk_tokens
        self._stages = stages
        self._plans = 0

    def plan(self, running: list[RunningSequence]) -> list[tuple[RunningSequence, Chunk]]:
        seqs = [seq for seq in running if seq.prefilling]
        if not seqs:
            return []
        self._plans += 1
        # A short prompt overtakes a long one, but not in every plan, so the long one cannot starve.
        if self._plans % _OLDEST_FIRST_EVERY:
            seqs.sort(key=lambda seq: (seq.sequence.request.priority, seq.tail_start - seq.num_scheduled))
        budget = self._budget(seqs, others_decode=len(seqs) < len(running))
        chunks: list[tuple[RunningSequence, Chunk]] = []
        for seq in seqs:
            size = min([seq.tail_start, *seq.snapshot_points]) - seq.num_scheduled
            if size > budget:
                size = budget - budget % _BLOCK or (0 if chunks else budget)
            if size:
                chunks.append((seq, _next_chunk(seq, size)))
                budget -= size
        return chunks

    def _budget(self, seqs: list[RunningSequence], others_decode: bool) -> int:
        budget = self._max_tokens
        if others_decode:
            context = max(seq.num_scheduled for seq in seqs)
            budget = max(int(budget / 4 / (1 + context // 8192 * 8192 / ATTENTION_PARITY)), _BLOCK)
        if self._stages > 1:
            work = sum(seq.tail_start - seq.start for seq in seqs)
            budget = min(budget, max(work // (_CHUNKS_PER_STAGE * self._stages), _MIN_PIPELINE_CHUNK))
        return min(budget, self._max_tokens)


def _next_chunk(seq: RunningSequence, size: int) -> Chunk:
    sequence, start, end = seq.sequence, seq.num_scheduled, seq.num_scheduled + size
    images, pixels = sequence.request.images, {}
    while seq.images_sent < len(images) and images[seq.images_sent].start < end:
        if images[seq.images_sent].stop > start:
            pixels[seq.images_sent] = images[seq.images_sent].pixels
        seq.images_sent += 1
    seq.num_scheduled = end
    logprobs = sequence.request.prompt_logprobs if sequence.scores_prompt else None
    return Chunk(seq.slot, start, sequence.tokens[start:end], pixels, logprobs, sequence.tokens[end])
