"""CUDA, XPU or CPU: graphs and collectives."""
