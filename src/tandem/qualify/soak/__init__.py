"""Keeps a server under load for a long time, logs what goes wrong, and sums up the log."""
