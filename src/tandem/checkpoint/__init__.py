"""Checkpoint readers, weight formats, sharding and the memory plan."""
