"""Small shapes at which any kernel can be compared with its reference on the CPU."""

from dataclasses import replace

import torch

from tandem.contracts.model_config import DFlashConfig, MoeConfig
from tandem.kernels.ops import Ops
from tandem.kernels.selftest.compare import relative_error
from tandem.kernels.selftest.ops import OpTestCases, Shapes

DFLASH = DFlashConfig(
    layers=1, heads=3, kv_heads=1, head_dim=32, intermediate_size=48, norm_eps=1e-6, rope=None, window=200,
    block_size=6, mask_token_id=0, taps=(0,), conv_taps=3, conv_group_size=16, selector_rank=24, selector_top_k=12,
)  # fmt: skip
SMALL = Shapes(
    hidden=80, mlp=48, vocab=700, heads=3, kv_heads=1, head_dim=32, rotating_pairs=4, gated=True, normed=True,
    key_heads=1, value_heads=2, key_dim=32, value_dim=16, conv_width=4, query_lens=(1, 4, 8),
    dtype=torch.float32, kv_dtype=torch.float32, state_dtype=torch.float32, context=600, chunk=70, dflash=DFLASH,
    moe=MoeConfig(experts=11, experts_per_token=3, shared_intermediate_size=32),
)  # fmt: skip
HALF = replace(SMALL, dtype=torch.float16, kv_dtype=torch.float16, kv_heads=2, heads=4, gated=False, normed=False)


def kernel_error(name, shapes, kernel, query_len=None):
    cases = OpTestCases(shapes, torch.device("cpu"))
    mine, right = cases.make(name, query_len), cases.make(name, query_len)
    return relative_error(mine.observe(kernel(*mine.arguments)), right.observe(getattr(Ops(), name)(*right.arguments)))
