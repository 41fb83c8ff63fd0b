"""Flags: their spellings, values and parsing."""
