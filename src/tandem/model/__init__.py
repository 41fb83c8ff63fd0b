"""The network: attention, DeltaNet, MLP, the MTP head and the vision tower."""
