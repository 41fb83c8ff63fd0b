"""Which devices, which split, which link, and how much memory."""
