"""What the benchmarks share: a timed client, tables, and ranks that run in the benchmark's own process."""
