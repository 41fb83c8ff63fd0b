"""Requests to plans: pages, slots and the prefix tree. Integers only, no torch."""
