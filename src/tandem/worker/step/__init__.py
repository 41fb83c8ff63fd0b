"""One step on a rank: the runners for a plan's chunks and for its decodes, and the tensors that they work on."""
