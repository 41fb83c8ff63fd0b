"""The ways that ranks exchange tensors."""
