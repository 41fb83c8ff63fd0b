"""Processes, sockets, the environment and the probe cache on disk."""
