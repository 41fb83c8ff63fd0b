"""Reads what the operating system knows about the cards, without opening a card."""
