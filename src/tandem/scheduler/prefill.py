"""Plans a prefill step: cuts prompts into chunks, and packs the chunks into one budget of tokens."""

from typing import NamedTuple

from tandem.contracts.step import GDN_BLOCK, Capacity, Chunk
from tandem.scheduler.sequence import RunningSequence

ATTENTION_PARITY = 65_536
"""About the context length at which attention doubles the cost of a token."""
_SHARE_BESIDE_DECODES = 0.25
"""The share of the budget that a step uses while other sequences decode, since they wait for the step."""
_CONTEXT_STEP = 8192
"""The budget shrinks with the context in steps of this many tokens, so that few different chunk sizes occur."""
_CHUNKS_PER_STAGE = 4
_MIN_PIPELINE_CHUNK = 256
_OLDEST_FIRST_EVERY = 4


class ScheduledChunk(NamedTuple):
    """The scheduler's record of one chunk in flight."""

    running: RunningSequence
    chunk: Chunk


class ChunkPlanner:
    """Builds prefill steps from the running sequences whose prompts are not yet computed."""

    def __init__(self, capacity: Capacity, stages: int, min_tokens: int) -> None:
        """Other streams' decodes never shrink the budget below `min_tokens`."""
        self._min_tokens = min_tokens
        self._max_tokens = capacity.max_chunk_tokens
        self._stages = stages
        self._plans = 0

    def plan(self, all_running: list[RunningSequence]) -> list[ScheduledChunk]:
        """Return the next prefill step's chunks. `all_running` is in the order of priority and arrival."""
        prefilling = [running for running in all_running if running.prefilling]
        if not prefilling:
            return []
        self._plans += 1
        # Short prompts usually go first. Some plans keep the order of arrival, so that a long prompt cannot starve.
        if self._plans % _OLDEST_FIRST_EVERY != 0:
            prefilling.sort(key=lambda one: (one.sequence.request.priority, one.tail_start - one.num_scheduled))
        budget = self._budget(prefilling, others_decode=len(prefilling) < len(all_running))
        chunks: list[ScheduledChunk] = []
        for running in prefilling:
            size = min([running.tail_start, *running.snapshot_points]) - running.num_scheduled
            if size > budget:
                size = budget - budget % GDN_BLOCK
                if size == 0 and not chunks:
                    size = budget  # The budget is less than a block, and the step must still make progress.
            if size:
                chunks.append(ScheduledChunk(running, _next_chunk(running, size)))
                budget -= size
        return chunks

    def _budget(self, prefilling: list[RunningSequence], others_decode: bool) -> int:
        """Return how many tokens the step may hold."""
        budget = self._max_tokens
        if others_decode:
            context = max(running.num_scheduled for running in prefilling)
            cost_per_token = 1 + (context - context % _CONTEXT_STEP) / ATTENTION_PARITY
            budget = max(int(budget * _SHARE_BESIDE_DECODES / cost_per_token), self._min_tokens)
        if self._stages > 1:  # The stages work at the same time only if the prompts make several chunks for each.
            tokens = sum(running.tail_start - running.start for running in prefilling)
            budget = min(budget, max(tokens // (_CHUNKS_PER_STAGE * self._stages), _MIN_PIPELINE_CHUNK))
        return min(budget, self._max_tokens)


def _next_chunk(running: RunningSequence, size: int) -> Chunk:
    """Make the sequence's next chunk, and record that it is scheduled."""
    sequence, start, end = running.sequence, running.num_scheduled, running.num_scheduled + size
    images, pixels = sequence.request.images, {}
    while running.images_sent < len(images) and images[running.images_sent].start < end:
        if images[running.images_sent].stop > start:  # An image that ends sooner came from the cache.
            pixels[running.images_sent] = images[running.images_sent].pixels
        running.images_sent += 1
    running.num_scheduled = end
    logprobs = sequence.request.prompt_logprobs if sequence.scores_prompt else None
    return Chunk(running.slot, start, sequence.tokens[start:end], pixels, logprobs, next_token=sequence.tokens[end])
