"""The links through which ranks exchange tensors."""
