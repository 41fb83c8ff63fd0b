"""Speculative decoding on a rank: the drafters."""
