"""Triton versions of the operations. Plain pointers only, so one source serves NVIDIA and Intel."""
