"""Prometheus metrics under vLLM's and OVMS's names, and the throughput log."""
