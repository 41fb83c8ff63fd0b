"""Chooses one sequence's source of drafts, and says how likely each draft is to be accepted."""

from array import array

from tandem.contracts.request import DraftSource
from tandem.contracts.step import USUAL_COPY_TOKENS
from tandem.scheduler.spec.acceptance import DrafterAcceptance, SequenceAcceptance
from tandem.scheduler.spec.ngram import NgramProposer
from tandem.scheduler.spec.proposal import Proposal, matching_length

_PRIORS: dict[DraftSource, float] = {"copy": 0.9, "grammar": 0.97}
"""The acceptance that is assumed in a new sequence. Forced text can be refused, if the model spells it otherwise."""


class DraftPolicy:
    """Chooses one sequence's proposals from how well each source has predicted that sequence.

    A source is judged against the tokens that the model produced, even when the step did not verify its drafts. So a
    source that is not used still shows when it has become good.
    """

    def __init__(self, max_len: int) -> None:
        self._ngram = NgramProposer(max_len)
        self._acceptance = {source: SequenceAcceptance() for source in ("drafter", "copy", "grammar")}
        self._copy: list[int] | None = None
        """The drafts to copy after the sequence's present tokens. None until `propose` has looked for them."""
        self._copied_in_a_row = 0
        """How many copied drafts have been right since the last wrong one. A copy may grow to this length."""

    def propose(
        self, drafter: Proposal, keys: "array[int]", max_copy_tokens: int, server: DrafterAcceptance
    ) -> Proposal:
        """Return the drafter's proposal or a copy from the context, whichever should have more drafts accepted."""
        if not max_copy_tokens:
            return drafter
        if self._copy is None:
            length = max(USUAL_COPY_TOKENS, self._copied_in_a_row)
            self._copy = self._ngram.propose(keys, min(length, max_copy_tokens))
        if not self._copy:
            return drafter
        copy = Proposal.of("copy", self._copy)
        if sum(self.chances(copy, server)) > sum(self.chances(drafter, server)):
            return copy
        return drafter

    def chances(self, proposal: Proposal, server: DrafterAcceptance) -> list[float]:
        """Return each draft's chance of being accepted. At an acceptance of 0.8 they are 0.8, 0.64, 0.512, ..."""
        own = self._estimate(proposal.source, server)
        forced = self._estimate("grammar", server) if proposal.forced else own
        chances, chance = [], 1.0
        for index in range(proposal.length):
            chance *= forced if index < proposal.forced else own
            chances.append(chance)
        return chances

    def observe(
        self, produced: list[int], drafter_drafts: list[int], forced: list[int], server: DrafterAcceptance
    ) -> None:
        """Judge what each source had guessed for the tokens that a step has just `produced`.

        The tokens that the grammar `forced` say nothing about the other sources, so those are judged only after them.
        """
        self._judge("grammar", forced, produced)
        skipped = len(forced)
        if self._copy and self._copy[:skipped] == forced:
            judged, right = self._judge("copy", self._copy[skipped:], produced[skipped:])
            self._copied_in_a_row = self._copied_in_a_row + right if right == judged else 0
        self._copy = None
        if drafter_drafts[:skipped] == forced:
            judged, right = self._judge("drafter", drafter_drafts[skipped:], produced[skipped:])
            if judged:
                server.observe(judged, right)

    def _judge(self, source: DraftSource, drafts: list[int], produced: list[int]) -> tuple[int, int]:
        """Record and return how many drafts could be judged, and how many were right. None after a wrong one can be."""
        right = matching_length(drafts, produced)
        judged = min(right + 1, len(drafts), len(produced))
        if judged:
            self._acceptance[source].observe(judged, right)
        return judged, right

    def _estimate(self, source: DraftSource, server: DrafterAcceptance) -> float:
        return self._acceptance[source].estimate(server.recent if source == "drafter" else _PRIORS[source])
