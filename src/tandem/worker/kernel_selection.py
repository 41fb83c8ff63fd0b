"""The kernels that a rank will use, each held to its reference at the model's shapes on the user's card."""

import dataclasses
import hashlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tandem.contracts.deployment import CheckResult, Deployment
from tandem.contracts.shard import Shard
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.kernels.fbgemm import fbgemm_gemms
from tandem.kernels.gemm import REFERENCE_GEMM, Gemm, GemmBackend
from tandem.kernels.matrix import Matrix
from tandem.kernels.ops import NEEDS_HOST, Ops
from tandem.kernels.selftest.gemm import GemmTest
from tandem.kernels.selftest.ops import OpTestCases, Shapes, relative_error, tolerance
from tandem.model.linear import SKINNY_ROWS, Linear
from tandem.worker.autotune import Autotuner, Candidate, WrongResultError, describe

_DECODE_BATCHES = (1, 3, 7, 13, 30, 70)
"""Enough row counts to meet every tile size."""
_LAST_RESORT = 1e9
"""Seconds: the time of a candidate that serves only if every other is wrong."""
_UNTIMED = 1.0
"""The same for all, so the first right candidate wins."""
_DELTANET_OPERATIONS = {"gated_norm", "recurrent_delta", "chunked_delta"}


class KernelSelector:
    def __init__(
        self, deployment: Deployment, shard: Shard, accelerator: Accelerator, autotuner: Autotuner, graphs: bool
    ) -> None:
        self._accelerator = accelerator
        self._autotuner = autotuner
        self._graphs = graphs
        self._shapes = rank_shapes(deployment, shard)
        self._prefill_rows = min(max(deployment.capacity.max_chunk_tokens, 2 * SKINNY_ROWS), 2048) + 3
        self._unused = set() if deployment.config.deltanet else set(_DELTANET_OPERATIONS)
        if shard.tp_size == 1:
            self._unused.add("sum_splits")
        if not shard.is_last:
            self._unused |= {"sample", "accept_drafts"}
        self._selected: dict[str, GemmBackend] = {}
        self.names: dict[str, str] = {}
        self._kernels: dict[str, Callable[..., Any]] = {}
        self._gemms: list[GemmBackend] = []
        if deployment.settings.kernels == "auto":
            self._gemms += accelerator.vendor_gemms()
            if not accelerator.is_card and _has_spare_ram(deployment):
                self._gemms += fbgemm_gemms()
            try:
                self._kernels, gemms = accelerator.triton_kernels(deployment.settings.fp8_activations)
                self._gemms += gemms
            except Exception as error:
                autotuner.checks.append(CheckResult("Triton", False, describe(error)))

    @property
    def fingerprint(self) -> str:
        chosen = sorted((subject, winner.name) for subject, winner in self._selected.items())
        return hashlib.sha256(repr((chosen, sorted(self.names.items()))).encode()).hexdigest()

    def ops(self) -> Ops:
        cases, chosen = OpTestCases(self._shapes, self._accelerator.device), {}
        for field in dataclasses.fields(Ops):
            if field.name not in self._unused:
                reference = getattr(Ops(), field.name)
                options = {"triton": self._kernels[field.name]} if field.name in self._kernels else {}
                options["torch"] = reference
                candidates = [
                    Candidate(
                        name,
                        partial(self._check_operation, cases, field.name, kernel, reference),
                        partial(self._time_operation, cases, field.name, kernel),
                    )
                    for name, kernel in options.items()
                ]
                best = candidates[self._autotuner.select(field.name, str(self._shapes), candidates, together=True)].name
                self.names[field.name], chosen[field.name] = best, options[best]
        return Ops(**chosen)

    def bind(self, matrix: Matrix, replicated: bool = False, decode_only: bool = False) -> Linear:
        """`replicated`: every rank of the stage holds this whole matrix, and binds it at this same point."""
        is_decode = self._gemm(matrix, True, replicated)
        return Linear(is_decode, is_decode if decode_only else self._gemm(matrix, False, replicated))

    def _gemm(self, matrix: Matrix, is_decode: bool, replicated: bool) -> Gemm:
        dtype = self._shapes.dtype
        kind = f"{'decode' if is_decode else 'prefill'} {matrix.format} product"
        subject = f"{kind} [{matrix.outputs} x {matrix.inputs}]"
        context = f"{dtype} {matrix.group} {matrix.scales is not None and matrix.scales.dtype} {replicated}"
        if subject + context not in self._selected:
            offered = [c for c in self._gemms if (c.is_decode if is_decode else c.long)]
            bound = [(c, gemm) for c in (*offered, REFERENCE_GEMM) if (gemm := c.bind(matrix, dtype))]
            trial = GemmTest(matrix, dtype, _DECODE_BATCHES if is_decode else (self._prefill_rows,))
            x = trial.activations(4 if is_decode else self._prefill_rows, matrix.inputs)
            candidates = [
                Candidate(
                    candidate.name,
                    partial(self._check_product, trial, gemm, candidate.tolerance),
                    partial(self._time_product, gemm, x, is_decode),
                )
                for candidate, gemm in bound
            ]
            winner = bound[self._autotuner.select(subject, context, candidates, replicated)][0]
            self._selected[subject + context] = winner
            self.names[kind] = ", ".join(sorted({winner.name, *self.names.get(kind, winner.name).split(", ")}))
        gemm = self._selected[subject + context].bind(matrix, dtype) or REFERENCE_GEMM.bind(matrix, dtype)
        assert gemm is not None
        return gemm

    def _check_operation(self, cases: OpTestCases, name: str, kernel: Callable, reference: Callable) -> str:
        mine, right = cases.make(name), cases.make(name)
        error = relative_error(mine.observe(kernel(*mine.arguments)), right.observe(reference(*right.arguments)))
        dtypes = [self._shapes.dtype, self._shapes.state_dtype] if "delta" in name else [self._shapes.dtype]
        return _within(error, 0.0 if mine.exact else max(tolerance(*dtypes), 0.02 * mine.coarse))

    def _time_operation(self, cases: OpTestCases, name: str, kernel: Callable) -> float:
        if self._accelerator.skips_timing:
            return _UNTIMED
        if self._graphs and name in NEEDS_HOST and kernel is getattr(Ops(), name):
            return _LAST_RESORT  # however quick it is alone, choosing it would cost the graphs
        return self._accelerator.seconds(partial(kernel, *cases.make(name).arguments), repeats=3)

    def _check_product(self, trial: GemmTest, gemm: Gemm, slack: float) -> str:
        return _within(trial.error(gemm), tolerance(self._shapes.dtype) + slack)

    def _time_product(self, gemm: Gemm, x: Tensor, is_decode: bool) -> float:
        if self._accelerator.skips_timing:
            return _UNTIMED
        run = partial(gemm.run, x)
        if not (is_decode and self._graphs):
            return self._accelerator.seconds(run, repeats=8)
        run()  # a decode step is replayed, so the cost of launching must not decide
        graph = GraphCapturer(self._accelerator).capture(lambda: [run() for _ in range(4)])
        return self._accelerator.seconds(graph.replay, repeats=20) / 4


def rank_shapes(deployment: Deployment, shard: Shard) -> Shapes:
    config, deltanet, dtype = deployment.config, deployment.config.deltanet, getattr(torch, deployment.dtype)
    return Shapes(
        hidden=config.hidden_size,
        mlp=shard.mlp.size,
        vocab=config.vocab_size,
        heads=shard.heads.size,
        kv_heads=shard.kv_heads.size,
        head_dim=config.head_dim,
        rotating_pairs=len(config.rope.inverse_frequencies),
        gated=config.attention_gate,
        normed=config.family != "llama",
        key_heads=shard.key_heads.size,
        value_heads=shard.value_heads.size,
        key_dim=deltanet.key_dim if deltanet else 0,
        value_dim=deltanet.value_dim if deltanet else 0,
        taps=deltanet.conv_width if deltanet else 0,
        dtype=dtype,
        kv_dtype=torch.float8_e4m3fn if deployment.settings.kv_cache_dtype == "fp8" else dtype,
        state_dtype=getattr(torch, deployment.settings.state_dtype),
    )


def _has_spare_ram(deployment: Deployment) -> bool:
    """Whether second copies of the weights, which the memory plan does not count, are sure to fit."""
    planned = sum(placement.planned_bytes for placement in deployment.placements)
    return all(2 * planned < placement.card.memory_bytes for placement in deployment.placements)


def _within(error: float, allowed: float) -> str:
    if error > allowed:
        found = "is not finite" if math.isinf(error) else f"is off by {error:.1e}, where {allowed:.1e} is allowed"
        raise WrongResultError(f"its result {found}")
    return f"error {error:.1e}"
