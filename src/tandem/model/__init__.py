"""The network: attention, Gated DeltaNet, the MLP, the drafters' layers and the vision tower.

Layers own no cache memory and choose no kernels. The worker hands them both, so the same code runs on every device.
Three terms are used throughout this package:

- The *residual stream* is the float32 tensor [rows, hidden] to which every block adds its output. A row is one token.
- *Partials* are a tensor [splits, rows, width] whose sum over the first axis is the real result. A split-K GEMM and an
  all-reduce both return partials. The next kernel adds them up as it loads them, which saves a launch.
- An *update* is a block's output, as partials, before the next block's norm adds it to the residual stream.
"""
