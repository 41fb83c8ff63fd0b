"""Defines a proposal: the drafts that one source offers for a sequence's next decode."""

from dataclasses import dataclass, field, replace

from tandem.contracts.request import DraftCount, DraftSource


@dataclass(frozen=True, slots=True)
class Proposal:
    """A chain of drafts: guesses at the tokens that follow the sequence's last token."""

    source: DraftSource
    length: int
    tokens: list[int] = field(default_factory=list)
    """The drafts. The list is empty while the host does not know them, because the previous step is in flight."""
    forced: int = 0
    """How many of the first drafts the sequence's grammar dictates. They count as the grammar's in any case."""

    @classmethod
    def of(cls, source: DraftSource, tokens: list[int], forced: int = 0) -> "Proposal":
        return cls(source, len(tokens), tokens, forced)

    def shortened(self, length: int) -> "Proposal":
        """Return the proposal with at most `length` drafts."""
        if length >= self.length:
            return self
        return replace(self, length=length, tokens=self.tokens[:length], forced=min(self.forced, length))

    def count(self, produced: list[int]) -> tuple[DraftCount, ...]:
        """Count the drafts by source, given the tokens that the step which verified them has produced."""
        accepted = matching_length(self.tokens, produced)
        counts = (
            DraftCount("grammar", self.forced, min(accepted, self.forced)),
            DraftCount(self.source, self.length - self.forced, max(accepted - self.forced, 0)),
        )
        return tuple(count for count in counts if count.drafted)


NO_DRAFTS = Proposal("drafter", 0)


def matching_length(first: list[int], second: list[int]) -> int:
    """Return how many tokens the two lists share at their start."""
    length = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        length += 1
    return length
