"""Lists the start-up self-tests of the decode kernels, with Intel's tiles, for one of Qwen3.8-27B's two ranks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor

from battlemage import launches as model
from tandem.checkpoint.quant_format import GRIDS, QuantFormat
from tandem.contracts.model_config import DFlashConfig, MoeConfig
from tandem.device.accelerator import Accelerator
from tandem.kernels import onednn
from tandem.kernels.gemm import GemmBackend
from tandem.kernels.grid import pack_codes
from tandem.kernels.head import Rescore
from tandem.kernels.matrix import Matrix
from tandem.kernels.moe import ExpertBank, Experts, MoeBackend
from tandem.kernels.ops import PREFILL_ATTENTION
from tandem.kernels.reference.head import rescore
from tandem.kernels.selftest.compare import relative_error, require_within, tolerance
from tandem.kernels.selftest.gemm import GemmTest
from tandem.kernels.selftest.moe import MoeTest
from tandem.kernels.selftest.ops import Shapes
from tandem.kernels.triton import backend, tuning
from tandem.loader.quantize import quantize
from tandem.worker.kernel_selection import KernelSelector

SelfTest = Callable[[], str]
"""Returns the size of the error in words, or raises."""

_PREFILL_OPS = {*PREFILL_ATTENTION, "chunked_delta"}
_DFLASH_OPS = {"window_attention", "dynamic_conv", "top_k", "select_drafts"}
_FP8_CACHE_OPS = ("rope_and_cache", "decode_attention")
_GEMM_OUTPUTS = 256
"""Fewer outputs than the model's matrices have, since the CPU computes each matrix instruction in a loop."""
_GRID_SHAPE = (160, 1312)
"""Outputs that leave a tile partly empty, and inputs that do not divide evenly among the splits."""
_GEMM_ROWS = (1, 13, 30)
"""Together these use all of Intel's tile sizes."""
_EXPERT_FORMATS = ("dense", "fp8", "int8", "int4", "q4_offset", "q6", "iq4")
_EXPERT_HIDDEN, _EXPERT_WIDTH = 512, 256
"""Narrower than the 35B's experts, but gate and up still take more than one tile of inputs."""

_TARGET = Shapes(
    hidden=model.HIDDEN, mlp=model.MLP // 2, vocab=model.VOCAB, heads=model.HEADS // 2, kv_heads=model.KV_HEADS // 2,
    head_dim=model.HEAD_DIM, rotating_pairs=model.ROTARY_PAIRS, gated=True, normed=True, key_heads=model.KEY_HEADS // 2,
    value_heads=model.VALUE_HEADS // 2, key_dim=model.DELTA_DIM, value_dim=model.DELTA_DIM, conv_width=model.CONV_WIDTH,
    dtype=torch.float16, kv_dtype=torch.float16, state_dtype=torch.float32, query_lens=(1, 4, 8),
    moe=MoeConfig(experts=256, experts_per_token=8, shared_intermediate_size=512),  # Only for the router's test.
)  # fmt: skip
_DFLASH = DFlashConfig(
    layers=1, heads=model.DRAFT_HEADS, kv_heads=model.DRAFT_KV_HEADS, head_dim=model.DRAFT_HEAD_DIM,
    intermediate_size=model.MLP, norm_eps=1e-6, rope=None, window=model.DRAFT_WINDOW, block_size=model.DRAFT_BLOCK,
    mask_token_id=0, taps=(0,), conv_taps=2, conv_group_size=16, selector_rank=model.DRAFT_RANK,
    selector_top_k=model.DRAFT_TOP_K,
)  # fmt: skip
_DRAFT = replace(
    _TARGET, heads=_DFLASH.heads, kv_heads=_DFLASH.kv_heads, head_dim=_DFLASH.head_dim, gated=False,
    dtype=torch.bfloat16, kv_dtype=torch.bfloat16, dflash=_DFLASH,
)  # fmt: skip


def decode_tests(plain: bool) -> Iterator[tuple[str, SelfTest]]:
    """Yield each self-test with its name. `plain` selects the fallback configurations."""
    tiles = replace(tuning.for_intel(model.XE_CORES, "large"), isa="")  # A CPU cannot run the GPU's assembly.
    if plain:
        tiles = tiles.simplified()
    kernels = backend.ops(tiles)
    check_op = partial(KernelSelector._check_op, SimpleNamespace(_accelerator=Accelerator("cpu")))
    for op, kernel in kernels.items():
        if op not in _PREFILL_OPS:
            yield op, partial(check_op, _DRAFT if op in _DFLASH_OPS else _TARGET, op, kernel)
    for op in _FP8_CACHE_OPS:
        yield f"{op} (fp8 cache)", partial(check_op, replace(_TARGET, kv_dtype=torch.float8_e4m3fn), op, kernels[op])
    for name, rival in ({} if plain else tiles.attention_rivals()).items():
        yield (
            f"decode_attention ({name})",
            partial(check_op, _TARGET, "decode_attention", backend.ops(rival)["decode_attention"]),
        )
    yield "rescore", partial(_check_rescore, backend.rescore(tiles))
    decode_gemm = next(offer for offer in backend.gemms(tiles, fp8_activations=False) if offer.decode)
    for weight_format in ("dense", "fp8", "int8", "int4"):
        yield f"gemm ({weight_format})", partial(_check_gemm, decode_gemm, weight_format)
    for form in model.GRID_FORMATS:
        yield f"grid gemm ({form})", partial(_check_gemm, decode_gemm, form, _GRID_SHAPE)
    for offer in backend.moes(tiles):
        for form in _EXPERT_FORMATS:
            yield f"experts ({offer.name}, {form})", partial(_check_experts, offer, form)
    yield "inputs of oneDNN's int8 gemm", partial(_check_int8_inputs, backend.onednn_int8(tiles))


def _check_rescore(kernel: Rescore) -> str:
    """Compare the logits that the reference replaces. The kernel may replace more."""
    generator = torch.Generator().manual_seed(0)
    head, hidden = (torch.randn((rows, model.HIDDEN), generator=generator).to(_TARGET.dtype) for rows in (256, 4))
    errors, screened = torch.full((len(head),), 0.1), hidden.float() @ head.float().T + 9
    found, expected = screened.clone(), screened.clone()
    kernel(found, hidden, head, errors)
    rescore(expected, hidden, head, errors)
    replaced = expected != screened
    return require_within(relative_error([found[replaced]], [expected[replaced]]), tolerance(torch.float32))


def _check_int8_inputs(offer: GemmBackend) -> str:
    """Test the kernels that write this GEMM's input. PyTorch on the CPU stands in for oneDNN's part."""

    def int4_gemm(x: Tensor, nibbles: Tensor, group: int, scales: Tensor, zeros: Tensor) -> Tensor:
        weight = Matrix("int4", nibbles.view(torch.uint8), scales, zeros).dequantize(torch.float32)
        return (x.float() @ weight.T).to(x.dtype)

    with patch.object(onednn, "_int4_gemm", int4_gemm):
        return _check_gemm(offer, "int8")


def _check_gemm(offer: GemmBackend, form: str, shape: tuple[int, int] = (_GEMM_OUTPUTS, model.HIDDEN)) -> str:
    dtype, matrix = _TARGET.dtype, _random_matrix(form, shape, torch.Generator().manual_seed(0)).interleave()
    return require_within(GemmTest(matrix, dtype, _GEMM_ROWS).error(offer.bind(matrix, dtype)), tolerance(dtype))


def _check_experts(offer: MoeBackend, form: str) -> str:
    generator = torch.Generator().manual_seed(0)

    def bank(count: int) -> ExpertBank:
        gate, up = (_random_matrix(form, (count * _EXPERT_WIDTH, _EXPERT_HIDDEN), generator) for _ in range(2))
        return ExpertBank(gate, up, _random_matrix(form, (count * _EXPERT_HIDDEN, _EXPERT_WIDTH), generator))

    return MoeTest(Experts(bank(3), bank(1)), 2, _TARGET.dtype).check(offer.run, (3,))


def _random_matrix(form: str, shape: tuple[int, int], generator: torch.Generator) -> Matrix:
    """Return random weights as `dense`, in a grid format, or quantised as `--quantization` would."""
    if form not in GRIDS:
        weight = torch.randn(shape, generator=generator) * 0.02
        return Matrix("dense", weight.to(_TARGET.dtype)) if form == "dense" else quantize(weight, form)
    grid, quant = GRIDS[form], QuantFormat(form, model.GRID_FORMATS[form], "float16")
    codes = torch.randint(len(grid.levels), shape, generator=generator, dtype=torch.uint8)
    _, *by_group = quant.tensors(*shape, "float16")
    factors = [(torch.randn(spec.shape, generator=generator) / 100).half() for spec in by_group]
    return Matrix(form, pack_codes(grid, codes), *factors)
