"""Keeps agents' histories on the card between their turns, when the histories do not all fit.

An agent sends its next turn a moment after each answer. Without this module, a waiting request would be admitted in
that moment and evict the agent's history. The agent would then wait and evict another, so that every turn would be
computed from the start. Instead, an answered conversation *reserves* its cached pages for up to a minute, and its next
turn may overtake the requests that wait. `admission.py` limits the overtaking, so that no request starves.
"""

import math
import zlib
from collections import deque
from dataclasses import dataclass

from tandem.scheduler.sequence import Sequence

_MIN_TOKENS = 4096
"""A shorter history is quick to compute again, so it is not tracked."""
_TOKENS_PER_RESERVED_SECOND = 1600
"""A reservation lasts about 1.5 times as long as two B70s would need to compute the history again."""
_MAX_RESERVED_SECONDS = 60.0
_IDLE_SHARE = 1 / 3
"""The share of a reservation's time for which it may keep the card idle. A busy card loses little by a longer wait."""
_ACTIVE_SECONDS = 600.0
"""A conversation whose last answer is older than this counts as ended."""
_MAX_CONVERSATIONS = 256
_LAST_KEYS = 8


@dataclass(eq=False)
class Conversation:
    """What is remembered of an answered request, in order to recognise its next turn even after an eviction."""

    salt: str
    length: int
    """How many of the prompt's tokens the next turn is certain to start with."""
    last_keys: bytes
    """The last few of those tokens, which rule out most other prompts cheaply."""
    checksum: int
    priority: int
    answered_at: float
    has_continued: bool
    """The request was itself a later turn. After a first turn, there may well be no other."""
    pages: int
    """How many pages the answer left idle in the cache."""
    reserved_until: float

    def is_start_of(self, sequence: Sequence) -> bool:
        if sequence.request.cache_salt != self.salt or sequence.prompt_length < self.length:
            return False
        return _last_keys(sequence, self.length) == self.last_keys and _checksum(sequence, self.length) == self.checksum


class Conversations:
    """The recently answered conversations of one replica, and the pages that they reserve."""

    def __init__(self) -> None:
        self.recomputed_tokens = 0
        """How many tokens of earlier turns were computed again, because their state had been evicted."""
        self._recent: deque[Conversation] = deque(maxlen=_MAX_CONVERSATIONS)
        self._earlier_turns: dict[Sequence, Conversation | None] = {}
        """For each waiting or running request that has been looked up, the conversation that it continues."""

    def earlier_turn(self, sequence: Sequence) -> Conversation | None:
        """Return the conversation that the request continues, if there is one."""
        if sequence.prompt_length < _MIN_TOKENS:
            return None
        if sequence not in self._earlier_turns:
            matches = [conversation for conversation in self._recent if conversation.is_start_of(sequence)]
            self._earlier_turns[sequence] = max(matches, key=lambda one: one.length, default=None)
        return self._earlier_turns[sequence]

    def looked_up(self, sequence: Sequence, cached_tokens: int) -> None:
        """End the reservation of a waiting request's conversation, if most of its history has been evicted even so.

        The request would otherwise overtake others and evict the next conversation, which would then do the same.
        """
        conversation = self.earlier_turn(sequence)
        if conversation and cached_tokens < conversation.length // 2:
            conversation.reserved_until = 0.0

    def admitted(self, sequence: Sequence, cached_tokens: int) -> None:
        """Note that a request has claimed its cached prefix, and count the history that it did not find."""
        if conversation := self.earlier_turn(sequence):
            conversation.reserved_until = 0.0
            self.recomputed_tokens += max(conversation.length - 1 - cached_tokens, 0)

    def answered(self, sequence: Sequence, idle_pages: int, now: float) -> None:
        """Remember a request that has finished its answer, and has left `idle_pages` in the cache."""
        earlier = self._earlier_turns.pop(sequence, None)
        if earlier is not None and earlier in self._recent:
            self._recent.remove(earlier)
        boundaries = sequence.request.boundaries
        length = boundaries[-1] if boundaries else sequence.prompt_length
        if length < _MIN_TOKENS:
            return
        seconds = min(length / _TOKENS_PER_RESERVED_SECOND, _MAX_RESERVED_SECONDS)
        conversation = Conversation(
            salt=sequence.request.cache_salt,
            length=length,
            last_keys=_last_keys(sequence, length),
            checksum=_checksum(sequence, length),
            priority=sequence.request.priority,
            answered_at=now,
            has_continued=earlier is not None,
            pages=idle_pages,
            reserved_until=now + seconds,
        )
        self._recent.append(conversation)

    def forget(self, sequence: Sequence) -> None:
        """Drop what is known of a request that leaves without an answer."""
        self._earlier_turns.pop(sequence, None)

    def reservations(self, priority: int, now: float, card_is_idle: bool) -> tuple[int, float]:
        """Return how many pages are reserved against a request of this priority, and when that number next falls.

        Only a conversation that has already continued is worth leaving the card idle for.
        """
        pages, first_end = 0, math.inf
        for one in self._recent:
            end = one.reserved_until
            if card_is_idle:
                end = one.answered_at + _IDLE_SHARE * (end - one.answered_at) if one.has_continued else 0.0
            if end > now and one.priority <= priority:
                pages, first_end = pages + one.pages, min(first_end, end)
        return pages, first_end

    def active_tokens(self, now: float) -> int:
        """Return the total length of the conversations that are still going on."""
        continuing = set(self._earlier_turns.values())
        return sum(
            one.length
            for one in self._recent
            if one in continuing or (one.has_continued and now - one.answered_at < _ACTIVE_SECONDS)
        )


def _last_keys(sequence: Sequence, length: int) -> bytes:
    return sequence.keys[length - _LAST_KEYS : length].tobytes()


def _checksum(sequence: Sequence, length: int) -> int:
    return zlib.crc32(sequence.keys[:length])
