"""Speculative decoding in the scheduler: which drafts each sequence verifies, and how many.

- `proposal.py`: a proposal is one source's drafts for one sequence.
- `policy.py`: each sequence's policy picks a proposal, and says how likely each of its drafts is to be accepted.
- `acceptance.py`: the estimates behind those chances.
- `budget.py`: divides a step's rows among the proposals, by their chances and by what the rows cost.
- `ngram.py`: finds drafts to copy from the context.
- `draft_vocab.py`: chooses the tokens that the drafter's small output head scores.
"""
