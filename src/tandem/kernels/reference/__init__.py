"""Every operation in plain PyTorch: the definition of right, and the last resort on any device."""
