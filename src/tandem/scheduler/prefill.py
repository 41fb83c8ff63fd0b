"""Cuts prompts into chunks and packs them into one plan."""

from tandem.contracts.step import Capacity, Chunk
from tandem.scheduler.sequence import Seat

_BLOCK = 64
"""The chunked delta rule's block. Cuts on its multiples leave a prompt's arithmetic as it would be uncut."""
_MIN_PIPELINE_CHUNK = 256
_CHUNKS_PER_STAGE = 4
_ATTENTION_PARITY = 65_536
"""About the context at which attention doubles the cost of a token."""
_OLDEST_FIRST_EVERY = 4


class ChunkPlanner:
    def __init__(self, capacity: Capacity, stages: int) -> None:
        self._max_tokens = capacity.max_chunk_tokens
        self._stages = stages
        self._plans = 0

    def plan(self, running: list[Seat]) -> list[tuple[Seat, Chunk]]:
        seats = [seat for seat in running if seat.prefilling]
        if not seats:
            return []
        self._plans += 1
        # A short prompt overtakes a long one, but not in every plan, so the long one cannot starve.
        if self._plans % _OLDEST_FIRST_EVERY:
            seats.sort(key=lambda seat: (seat.sequence.request.priority, seat.tail_start - seat.planned))
        budget = self._budget(seats, others_decode=len(seats) < len(running))
        chunks: list[tuple[Seat, Chunk]] = []
        for seat in seats:
            size = min([seat.tail_start, *seat.stops]) - seat.planned
            if size > budget:
                size = budget - budget % _BLOCK or (0 if chunks else budget)
            if size:
                chunks.append((seat, _next_chunk(seat, size)))
                budget -= size
        return chunks

    def _budget(self, seats: list[Seat], others_decode: bool) -> int:
        budget = self._max_tokens
        if others_decode:
            context = max(seat.planned for seat in seats)
            budget = max(int(budget / 4 / (1 + context // 8192 * 8192 / _ATTENTION_PARITY)), _BLOCK)
        if self._stages > 1:
            work = sum(seat.tail_start - seat.start for seat in seats)
            budget = min(budget, max(work // (_CHUNKS_PER_STAGE * self._stages), _MIN_PIPELINE_CHUNK))
        return min(budget, self._max_tokens)


def _next_chunk(seat: Seat, size: int) -> Chunk:
    sequence, start, end = seat.sequence, seat.planned, seat.planned + size
    images, pixels = sequence.request.images, {}
    while seat.images_sent < len(images) and images[seat.images_sent].start < end:
        if images[seat.images_sent].stop > start:
            pixels[seat.images_sent] = images[seat.images_sent].pixels
        seat.images_sent += 1
    seat.planned = end
    logprobs = sequence.request.prompt_logprobs if sequence.scores_prompt else None
    return Chunk(seat.slot, start, sequence.tokens[start:end], pixels, logprobs, sequence.tokens[end])
