"""Each operation as a PyTorch reference, with its Triton and vendor versions."""
