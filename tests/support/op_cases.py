"""Small shapes at which any kernel can be held to its reference on the CPU."""

from dataclasses import replace

import torch

from tandem.kernels.ops import Ops
from tandem.kernels.selftest.compare import relative_error
from tandem.kernels.selftest.ops import OpTestCases, Shapes

SMALL = Shapes(
    hidden=80, mlp=48, vocab=700, heads=3, kv_heads=1, head_dim=32, rotating_pairs=4, gated=True, normed=True,
    key_heads=1, value_heads=2, key_dim=32, value_dim=16, taps=4,
    dtype=torch.float32, kv_dtype=torch.float32, state_dtype=torch.float32, context=600, chunk=70,
)  # fmt: skip
HALF = replace(SMALL, dtype=torch.float16, kv_dtype=torch.float16, kv_heads=2, heads=4, gated=False, normed=False)


def kernel_error(name, shapes, kernel):
    cases = OpTestCases(shapes, torch.device("cpu"))
    mine, right = cases.make(name), cases.make(name)
    return relative_error(mine.observe(kernel(*mine.arguments)), right.observe(getattr(Ops(), name)(*right.arguments)))
