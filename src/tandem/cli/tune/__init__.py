"""Starts the server with one set-up after another, measures each, and writes the fastest as a config."""
