"""Speculative decoding in the scheduler: draft depth, n-gram drafts and the draft vocabulary."""
