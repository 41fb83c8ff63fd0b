"""Commands and flags, with the vLLM and OVMS spellings of them."""
