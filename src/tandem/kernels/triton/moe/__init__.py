"""Holds the Triton kernels of a mixture-of-experts block: the router, and the experts' GEMM."""
