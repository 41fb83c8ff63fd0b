"""The engine: each replica's step loop, its workers and their recovery, routing, sleep and the disk cache."""
