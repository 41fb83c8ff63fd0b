"""Operations in batched PyTorch, for a card on which their Triton kernels fail. Most can be captured in a graph."""
