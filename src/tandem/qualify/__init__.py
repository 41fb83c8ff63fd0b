"""Benchmark, compare, soak and qualify any OpenAI-compatible server. HTTP clients only, no torch."""
