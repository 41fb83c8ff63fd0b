"""Calls the kernels' own launch code with shape-only tensors, as one rank of Qwen3.8-27B on a B70 would."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tandem.checkpoint.gguf.block_types import BLOCK_TYPES
from tandem.checkpoint.quant_format import BLOCK, Format, QuantFormat
from tandem.contracts.pools import SAMPLING_COLUMNS
from tandem.contracts.request import MAX_LOGPROBS
from tandem.contracts.step import PAGE_TOKENS
from tandem.kernels import metadata
from tandem.kernels.matrix import Matrix
from tandem.kernels.moe import ExpertBank, Experts
from tandem.kernels.triton import all_gather, backend, gemm, gemm_grid, int8_inputs, tuning
from tandem.kernels.triton.moe import experts as moe
from tandem.placement.footprint import DRAFT_VOCAB_SIZE

HIDDEN, MLP, VOCAB = 5120, 17408, 248320
HEADS, KV_HEADS, HEAD_DIM, ROTARY_PAIRS = 24, 4, 256, 32
KEY_HEADS, VALUE_HEADS, DELTA_DIM, CONV_WIDTH = 16, 48, 128, 4
DRAFT_HEADS, DRAFT_KV_HEADS, DRAFT_HEAD_DIM, DRAFT_WINDOW = 32, 8, 128, 2048
DRAFT_BLOCK, DRAFT_TOP_K, DRAFT_RANK = 8, 16, 256
MOE_HIDDEN, EXPERTS, EXPERTS_PER_TOKEN, EXPERT_WIDTH = 2048, 256, 8, 512
"""The sizes of Qwen3.5-35B-A3B, for the mixture-of-experts kernels."""
XE_CORES = 32
SEQUENCES, QUERY_LEN, CHUNK_TOKENS = 2, 4, 1024
FORMATS: tuple[Format, ...] = ("dense", "fp8_block", "fp8_row", "int8", "int4")
GRID_FORMATS: dict[Format, int] = {"q4_offset": 32, "q5_offset": 32, "q6": 16, "iq4": 32, "q4": 16, "iq2": 16}
"""The group size of the common grid formats. The other formats differ from these only in a constant."""
GGUF_EXPERTS = (
    (("Q4_K", "Q4_K", "Q6_K"), ("Q8_0", "Q8_0", "Q8_0")),
    (("Q4_K", "Q4_K", "Q4_K"), ("Q4_K", "Q4_K", "Q6_K")),
    (("Q5_K", "Q5_K", "Q5_K"), ("Q6_K", "Q6_K", "Q8_0")),
    (("IQ4_XS", "IQ4_XS", "IQ4_XS"), ("Q5_K", "Q5_K", "Q5_K")),
    (("IQ2_S", "Q3_K", "Q2_K"), ("Q8_0", "Q6_K", "Q4_0")),
)
"""The GGUF types of gate, up and down in one layer: for the routed experts, and then for the shared expert."""
NVIDIA_ONLY = {
    "gemm_w4a16_kernel",
    "grid_half_gemm_kernel",
    "fp8_quant_kernel",
    "fp8_rows_kernel",
    "fused_add_rms_norm_quant_kernel",
}


@dataclass(frozen=True)
class Launch:
    variant: str
    decode: bool
    call: Callable[[], object]


def shaped(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def shaped_matrix(quant: QuantFormat, outputs: int, inputs: int) -> Matrix:
    specs = quant.tensors(outputs, inputs, "float16")
    return Matrix(quant.format, *(shaped(*spec.shape, dtype=getattr(torch, spec.dtype)) for spec in specs))


def matrix_of(form: Format, outputs: int, inputs: int, dtype: torch.dtype) -> Matrix:
    if form == "dense":
        return Matrix(form, shaped(outputs, inputs, dtype=dtype))
    if form in ("fp8_block", "fp8_row"):
        scales = shaped(outputs // BLOCK, inputs // BLOCK) if form == "fp8_block" else shaped(1, outputs)
        return Matrix(form, shaped(outputs, inputs, dtype=torch.float8_e4m3fn), scales)
    groups, columns, scale_type = (1, inputs, torch.float32) if form == "int8" else (inputs // 128, inputs // 2, dtype)
    byte = partial(shaped, dtype=torch.uint8)
    return Matrix(form, byte(outputs, columns), shaped(groups, outputs, dtype=scale_type), byte(groups, outputs))


class Rank:
    def __init__(self, tp: int, dtype: torch.dtype, quick: bool, plain: bool = False) -> None:
        """`quick` keeps one shape and one source of inputs for each kernel."""
        self.tp, self.dtype, self.quick = tp, dtype, quick
        self.tuning = tuning.for_intel(XE_CORES, "large")
        if plain:
            self.tuning = self.tuning.simplified()
        self.ops = backend.ops(self.tuning)
        self.channels = (2 * KEY_HEADS + VALUE_HEADS) * DELTA_DIM // tp
        mixed = VALUE_HEADS * DELTA_DIM // tp
        self.shapes = {
            "gate_up": (2 * MLP // tp, HIDDEN),
            "down": (HIDDEN, MLP // tp),
            "qkv": (2 * (HEADS + KV_HEADS) * HEAD_DIM // tp, HIDDEN),
            "qkvz": (self.channels + mixed, HIDDEN),
            "out": (HIDDEN, mixed),
            "ba": (2 * VALUE_HEADS // tp, HIDDEN),
            "fc": (HIDDEN, 2 * HIDDEN),
            "head": (VOCAB // tp, HIDDEN),
        }

    def launches(self) -> Iterator[Launch]:
        yield from self._gemms()
        yield from self._grid_gemms()
        yield from self._layers(is_decode=False, split=False)
        # After a Triton GEMM the inputs are float32 partial sums; after oneDNN's, they are whole and 16-bit.
        for split in (True,) if self.quick else (True, False):
            yield from self._layers(is_decode=True, split=split)
            yield from self._sampling(split)
        yield from self._rescoring()
        yield from self._bookkeeping()
        yield from self._int8_inputs()
        yield from self._dflash()
        yield from self._moe()
        if not self.tuning.plain:
            yield from self._polling()

    def _gemms(self) -> Iterator[Launch]:
        for form in FORMATS:
            for name, (outputs, inputs) in self.shapes.items():
                if (self.quick and name != "down") or (form != "dense" and name == "ba"):
                    continue
                matrix = matrix_of(form, outputs, inputs, self.dtype)
                for rows in self.tuning.gemm_rows[: 1 if self.quick else None]:
                    run = partial(gemm.gemm, self.tuning, matrix, shaped(rows, inputs, dtype=self.dtype))
                    yield Launch(form, True, run)
                    if name == "gate_up" and gemm.fuses_swiglu(self.tuning, matrix):
                        yield Launch(form, True, partial(run, swiglu=True))
                if form != "dense":
                    yield Launch(form, False, partial(gemm.dequantize, self.tuning, matrix, self.dtype, slice(0, 128)))

    def _grid_gemms(self) -> Iterator[Launch]:
        for form, group in GRID_FORMATS.items():
            for name in ("down",) if self.quick else ("down", "gate_up", "ba"):  # TP2's `ba` is not interleaved.
                outputs, inputs = self.shapes[name]
                matrix = shaped_matrix(QuantFormat(form, group, "float16"), outputs, inputs).interleave()
                for rows in gemm_grid.ROW_TILES[: 1 if self.quick else None]:
                    x = shaped(rows, inputs, dtype=self.dtype)
                    yield Launch(form, True, partial(gemm_grid.gemm, self.tuning, [matrix], x))
                yield Launch(form, False, partial(gemm_grid.dequantize, self.tuning, matrix, self.dtype, slice(0, 128)))

    def _layers(self, is_decode: bool, split: bool) -> Iterator[Launch]:
        spans, tp, dtype = self._spans(is_decode), self.tp, self.dtype
        rows, heads = SEQUENCES * spans.max_query_len, VALUE_HEADS // tp
        down, gate_up, qkv, qkvz, ba = (
            self._result(name, rows, split) for name in ("down", "gate_up", "qkv", "qkvz", "ba")
        )

        def launch(operation: str, *operands: object, variant: str = "") -> Launch:
            return Launch(variant, is_decode, partial(self.ops[operation], *operands))

        for update in (down, None):
            yield launch("fused_add_rms_norm", shaped(rows, HIDDEN), update, shaped(HIDDEN), 1e-6, dtype)
        yield launch("sum_splits", down, torch.bfloat16)
        yield launch("swiglu", gate_up, dtype)
        yield launch("gated_norm", shaped(rows, heads, DELTA_DIM), qkvz, shaped(DELTA_DIM), 1e-6, dtype)
        gdn = metadata.GdnState(
            conv=shaped(CONV_WIDTH, self.channels),
            decay_rate=shaped(heads),
            dt_bias=shaped(heads),
            state=shaped(8, heads, DELTA_DIM, DELTA_DIM),
            input_ring=shaped(8, 20, self.channels, dtype=dtype),
            gate_ring=shaped(8, 20, 2 * heads),
            state_len=shaped(8, dtype=torch.int64),
        )
        if is_decode:
            yield launch("recurrent_delta", qkvz, ba, gdn, spans, shaped(DELTA_DIM), 1e-6)
        else:
            yield launch("chunked_delta", qkvz, ba, gdn, spans)
        layout = metadata.AttentionHeads(HEADS // tp, True, shaped(HEAD_DIM), shaped(HEAD_DIM), 1e-6)
        caches = {"": dtype} if self.quick else {"": dtype, "fp8 cache": torch.float8_e4m3fn}
        for variant, stored in caches.items():
            pages = shaped(64, 2, KV_HEADS // tp, PAGE_TOKENS, HEAD_DIM, dtype=stored)
            cache = metadata.PagedKV(pages, shaped(8, 4096, dtype=torch.int32))
            cos_sin, queries = shaped(rows, ROTARY_PAIRS, 2), shaped(rows, HEADS // tp, HEAD_DIM, dtype=dtype)
            yield launch("rope_and_cache", qkv, cos_sin, layout, cache, spans, dtype, variant=variant)
            attention = "decode_attention" if is_decode else "prefill_attention"
            yield launch(attention, queries, qkv, layout, cache, spans, variant=variant)
            if is_decode and split and not self.tuning.plain:
                eight_rows = replace(spans, max_query_len=DRAFT_BLOCK)
                for name, rival in self.tuning.attention_rivals().items():
                    for longest in (eight_rows,) if self.quick else (spans, eight_rows):
                        run = partial(backend.ops(rival)[attention], queries, qkv, layout, cache, longest)
                        yield Launch(", ".join(filter(None, [name, variant])), True, run)
            if not is_decode:
                yield launch("split_prefill_attention", queries, qkv, layout, cache, spans, variant=variant)

    def _sampling(self, split: bool) -> Iterator[Launch]:
        spans, rows, whole = self._spans(True), SEQUENCES * QUERY_LEN, partial(shaped, dtype=torch.int64)
        settings = (8, SAMPLING_COLUMNS)
        token_counts, masks = shaped(8, VOCAB, dtype=torch.int32), shaped(rows, VOCAB // 32, dtype=torch.int32)
        tables = metadata.SamplingTables(shaped(*settings), whole(*settings), token_counts, shaped(8, VOCAB))
        kinds = {
            "": (VOCAB, metadata.SamplingRows(spans, whole(rows), masks, whole(rows))),
            "draft": (DRAFT_VOCAB_SIZE, metadata.SamplingRows(spans, columns=whole(DRAFT_VOCAB_SIZE))),
        }
        for variant, (width, chosen) in kinds.items():
            logits = shaped(1, rows, width, dtype=torch.float32 if split else self.dtype)
            yield Launch(variant, True, partial(self.ops["sample"], logits, tables, chosen))

    def _rescoring(self) -> Iterator[Launch]:
        rows, (tokens, hidden) = SEQUENCES * QUERY_LEN, self.shapes["head"]
        half = partial(shaped, dtype=self.dtype)
        operands = shaped(rows, tokens), half(rows, hidden), half(tokens, hidden), shaped(tokens)
        yield Launch("screening", True, partial(backend.rescore(self.tuning), *operands))

    def _bookkeeping(self) -> Iterator[Launch]:
        each, rows = shaped(SEQUENCES, dtype=torch.int64), shaped(SEQUENCES * QUERY_LEN, dtype=torch.int64)
        slot_state = metadata.SlotState(*[each] * 4, shaped(SEQUENCES, QUERY_LEN, dtype=torch.int64))
        inputs, step = metadata.DecodeInput(*[each] * 5, rows), metadata.DecodeMetadata(*[each] * 4, rows, rows)
        output, token_counts = metadata.DecodeOutput(each, each, rows), shaped(8, VOCAB, dtype=torch.int32)
        yield Launch("", True, partial(self.ops["prepare_decode"], slot_state, inputs, step))
        yield Launch("", True, partial(self.ops["accept_drafts"], slot_state, inputs, step, rows, token_counts, output))

    def _int8_inputs(self) -> Iterator[Launch]:
        rows, given = SEQUENCES * QUERY_LEN, (self.tuning, self.dtype)
        gate_up, down = (self._result(name, rows, split=False) for name in ("gate_up", "down"))
        yield Launch(
            "", True, partial(int8_inputs.plain, *given, shaped(rows, self.shapes["out"][1], dtype=self.dtype))
        )
        yield Launch("", True, partial(int8_inputs.swiglu, *given, gate_up))
        for normed in (down[0],) if self.quick else (down[0], None):
            operands = (shaped(rows, HIDDEN), down, shaped(HIDDEN), 1e-6, normed)
            yield Launch("", True, partial(int8_inputs.fused_add_rms_norm, *given, *operands))

    def _dflash(self) -> Iterator[Launch]:
        half, whole = partial(shaped, dtype=torch.bfloat16), partial(shaped, dtype=torch.int64)
        spans, rows = replace(self._spans(True), max_query_len=DRAFT_BLOCK), SEQUENCES * DRAFT_BLOCK
        qkv = half(1, rows, (DRAFT_HEADS + 2 * DRAFT_KV_HEADS) * DRAFT_HEAD_DIM // self.tp)
        heads = metadata.AttentionHeads(DRAFT_HEADS // self.tp, False, *[shaped(DRAFT_HEAD_DIM)] * 2, 1e-6)
        pages = half(64, 2, DRAFT_KV_HEADS // self.tp, PAGE_TOKENS, DRAFT_HEAD_DIM)
        cache = metadata.PagedKV(pages, shaped(8, 4097, dtype=torch.int32), window=DRAFT_WINDOW)
        tables = metadata.SamplingTables(shaped(8, SAMPLING_COLUMNS), whole(8, SAMPLING_COLUMNS), qkv, qkv)
        candidates = metadata.Candidates(shaped(rows, DRAFT_TOP_K), whole(rows, DRAFT_TOP_K))
        selector = (half(1, rows, DRAFT_RANK), half(VOCAB, DRAFT_RANK), half(VOCAB, DRAFT_RANK), whole(SEQUENCES))
        conv = (half(1, rows, HIDDEN), half(1, rows, HIDDEN // 4), shaped(2, 2, HIDDEN))
        for op, *operands in (
            ("rope_and_cache", qkv, shaped(rows, DRAFT_HEAD_DIM // 2, 2), heads, cache, spans, torch.bfloat16),
            ("window_attention", half(rows, heads.heads, DRAFT_HEAD_DIM), qkv, heads, cache, spans),
            ("dynamic_conv", *conv, 0, DRAFT_BLOCK, torch.bfloat16),
            ("dynamic_conv", *conv, 1, DRAFT_BLOCK, torch.float32),
            ("top_k", shaped(1, rows, VOCAB // self.tp, dtype=self.dtype), DRAFT_TOP_K),
            ("top_logprobs", shaped(rows, VOCAB), MAX_LOGPROBS),
            ("select_drafts", candidates, *selector, tables, spans, DRAFT_BLOCK - 1),
        ):
            yield Launch("DFlash2", True, partial(self.ops[op], *operands))

    def _moe(self) -> Iterator[Launch]:
        width, rows = EXPERT_WIDTH // self.tp, SEQUENCES * QUERY_LEN

        def bank(form: Format, count: int) -> ExpertBank:
            up = matrix_of(form, count * width, MOE_HIDDEN, self.dtype)
            return ExpertBank(gate=up, up=up, down=matrix_of(form, count * MOE_HIDDEN, width, self.dtype))

        def gguf_bank(types: tuple[str, str, str], count: int) -> ExpertBank:
            gate, up, down = (BLOCK_TYPES[name].quant for name in types)
            return ExpertBank(
                gate=shaped_matrix(gate, count * width, MOE_HIDDEN),
                up=shaped_matrix(up, count * width, MOE_HIDDEN),
                down=shaped_matrix(down, count * MOE_HIDDEN, width),
            )

        for logits in (shaped(8, rows, EXPERTS + 1), shaped(1, rows, EXPERTS + 1, dtype=self.dtype)):
            yield Launch("", True, partial(self.ops["route"], logits, EXPERTS_PER_TOKEN, self._spans(True)))
        weights = shaped(rows, EXPERTS_PER_TOKEN + 1)
        inputs = (shaped(rows, MOE_HIDDEN, dtype=self.dtype), weights.int(), weights)
        # Some quantisers leave the shared expert in 16 bits.
        pairs: list[tuple[Format, Format]] = [("int4", "dense"), *((form, form) for form in FORMATS)]
        layers = {
            "": [Experts(bank(routed, EXPERTS), bank(shared, 1)) for routed, shared in pairs],
            ", GGUF": [Experts(gguf_bank(routed, EXPERTS), gguf_bank(shared, 1)) for routed, shared in GGUF_EXPERTS],
        }
        for suffix, kinds in layers.items():
            for experts in kinds[:1] if self.quick else kinds:
                yield Launch(f"indexed{suffix}", True, partial(moe.indexed, self.tuning, *inputs, experts))
                yield Launch(f"gemv{suffix}", True, partial(moe.gemv, self.tuning, *inputs, experts))
                yield Launch(f"grouped{suffix}", False, partial(moe.grouped, self.tuning, *inputs, experts))

    def _polling(self) -> Iterator[Launch]:
        words = shaped(all_gather.buffer_words(2, 1 << 20), dtype=torch.int32)
        buffers, x = all_gather.PollingBuffers.over(words, 0, 2, words.device), shaped(2 * HIDDEN, dtype=torch.int32)
        yield Launch("", True, partial(all_gather.all_gather, self.tuning, x, buffers, 1000))

    def _spans(self, is_decode: bool) -> metadata.Spans:
        fields = {name: shaped(SEQUENCES, dtype=torch.int64) for name in ("slot", "start", "length", "offset")}
        longest = QUERY_LEN if is_decode else CHUNK_TOKENS
        return metadata.Spans.without_drafts(**fields, max_query_len=longest, is_decode=is_decode)

    def _result(self, name: str, rows: int, split: bool) -> Tensor:
        """What the GEMM with the matrix `name` hands to the next kernel."""
        outputs, inputs = self.shapes[name]
        matrix = matrix_of("dense" if name == "ba" else "fp8_block", outputs, inputs, self.dtype)
        splits = gemm.split_k(self.tuning, matrix) if split else 1
        return shaped(splits, rows, outputs, dtype=torch.float32 if split else self.dtype)


def kernel_names() -> set[str]:
    """Every kernel that can be launched on Intel's cards, so that none is left out unnoticed."""
    package = importlib.import_module(backend.__package__)
    modules = [
        importlib.import_module(item.name) for item in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    return {name for module in modules for name in vars(module) if name.endswith("_kernel")} - NVIDIA_ONLY
