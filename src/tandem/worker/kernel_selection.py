"""The kernels that a rank will use, each held to its reference at the model's shapes on the user's card."""

import dataclasses
import hashlib
from collections.abc import Callable
from functools import partial

import torch

from tandem.contracts.deployment import CheckResult, Deployment
from tandem.contracts.pools import PoolLayout
from tandem.contracts.shard import Shard
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.parallel import ParallelGroups
from tandem.kernels import backends
from tandem.kernels.gemm import REFERENCE_GEMM, SKINNY_ROWS, Gemm, GemmBackend, concatenated
from tandem.kernels.matrix import Matrix, Weight
from tandem.kernels.ops import NEEDS_HOST, Ops, public_name
from tandem.kernels.selftest.compare import describe, relative_error, require_within, tolerance
from tandem.kernels.selftest.gemm import GemmTest
from tandem.kernels.selftest.ops import OpTestCases, Shapes
from tandem.worker.autotune import Autotuner, Candidate

_DECODE_BATCHES = (1, 3, 7, 13, 30, 70)
"""Enough row counts to meet every tile size."""
_LAST_RESORT = 1e9
"""Seconds: the time of a candidate that serves only if every other is wrong."""
_UNTIMED = 1.0
"""The same for all, so the first right candidate wins."""
_DELTANET_OPS = {"gated_norm", "recurrent_delta", "chunked_delta"}


class KernelSelector:
    def __init__(
        self,
        deployment: Deployment,
        shard: Shard,
        accelerator: Accelerator,
        groups: ParallelGroups,
        autotuner: Autotuner,
        graphs: bool,
    ) -> None:
        self._accelerator = accelerator
        self._groups = groups
        self._autotuner = autotuner
        self._graphs = graphs
        self._shapes = rank_shapes(deployment, shard)
        self._prefill_rows = min(max(deployment.capacity.max_chunk_tokens, 2 * SKINNY_ROWS), 2048) + 3
        self._unused = set() if deployment.config.deltanet else set(_DELTANET_OPS)
        if shard.tp_size == 1:
            self._unused.add("sum_splits")
        if not shard.is_last:
            self._unused |= {"sample", "accept_drafts"}
        self._choices: list[tuple[str, str]] = []
        self._backends: list[backends.Backend] = []
        if deployment.settings.kernels == "auto":
            self._load_backends(deployment)

    @property
    def names(self) -> dict[str, str]:
        """For `/status`: the kernels that serve each operation and each kind of GEMM."""
        chosen: dict[str, set[str]] = {}
        for subject, name in self._choices:
            chosen.setdefault(subject.partition(" [")[0], set()).add(name)
        return {kind: ", ".join(sorted(names)) for kind, names in chosen.items()}

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self._choices).encode()).hexdigest()

    def select_ops(self) -> Ops:
        cases = OpTestCases(self._shapes, self._accelerator.device)
        used = [field.name for field in dataclasses.fields(Ops) if field.name not in self._unused]
        return Ops(**{op: self._select_op(op, cases) for op in used})

    def select_gemm(self, weight: Weight, is_decode: bool, mutable: bool = False) -> Gemm:
        matrices = [weight] if isinstance(weight, Matrix) else list(weight)
        # Another rank's share may fall into more formats. All must choose as often, so this one repeats its last.
        count = int(self._groups.all_max([len(matrices)])[0])
        padded = matrices + matrices[-1:] * (count - len(matrices))
        gemms = [self._select_gemm(matrix, is_decode, mutable) for matrix in padded]
        return gemms[0] if len(matrices) == 1 else concatenated(gemms[: len(matrices)])

    def _load_backends(self, deployment: Deployment) -> None:
        planned = sum(placement.planned_bytes for placement in deployment.placements)
        loaders = backends.backend_loaders(self._accelerator.kind, deployment.settings.fp8_activations, planned)
        for library, load in loaders.items():
            try:
                self._backends.append(load())
            except Exception as error:
                self._autotuner.checks.append(CheckResult(library, False, describe(error)))

    def _select(self, subject: str, context: str, candidates: list[Candidate]) -> int:
        index = self._autotuner.select(subject, context, candidates)
        self._choices.append((subject, candidates[index].name))
        return index

    def _select_op(self, op: str, cases: OpTestCases) -> Callable:
        kernels = {backend.name: backend.ops[op] for backend in self._backends if op in backend.ops}
        kernels["torch"] = getattr(Ops(), op)
        candidates = [
            Candidate(name, partial(self._check_op, cases, op, kernel), partial(self._time_op, cases, op, kernel))
            for name, kernel in kernels.items()
        ]
        return list(kernels.values())[self._select(public_name(op), str(self._shapes), candidates)]

    def _select_gemm(self, matrix: Matrix, is_decode: bool, mutable: bool) -> Gemm:
        dtype = self._shapes.dtype
        offered = [gemm for backend in self._backends for gemm in backend.gemms if gemm.serves(is_decode, mutable)]
        bound = [(backend, gemm) for backend in (*offered, REFERENCE_GEMM) if (gemm := backend.bind(matrix, dtype))]
        test = GemmTest(matrix, dtype, _DECODE_BATCHES if is_decode else (self._prefill_rows,))
        candidates = [
            Candidate(
                backend.name,
                partial(self._check_gemm, test, gemm, backend),
                partial(self._time_gemm, test, gemm, matrix.inputs, is_decode),
            )
            for backend, gemm in bound
        ]
        # `/status` and the probe cache call a GEMM a product.
        subject = f"{'decode' if is_decode else 'prefill'} {matrix.format} product [{matrix.outputs} x {matrix.inputs}]"
        context = f"{dtype} {matrix.group} {matrix.scales is not None and matrix.scales.dtype} {mutable}"
        return bound[self._select(subject, context, candidates)][1]

    def _check_op(self, cases: OpTestCases, op: str, kernel: Callable) -> str:
        mine, right, reference = cases.make(op), cases.make(op), getattr(Ops(), op)
        error = relative_error(mine.observe(kernel(*mine.arguments)), right.observe(reference(*right.arguments)))
        dtypes = [self._shapes.dtype, self._shapes.state_dtype] if "delta" in op else [self._shapes.dtype]
        return require_within(error, 0.0 if mine.exact else max(tolerance(*dtypes), 0.02 * mine.coarse))

    def _time_op(self, cases: OpTestCases, op: str, kernel: Callable) -> float:
        if self._accelerator.skips_timing:
            return _UNTIMED
        if self._graphs and op in NEEDS_HOST and kernel is getattr(Ops(), op):
            return _LAST_RESORT  # however quick it is alone, choosing it would cost the graphs
        return self._accelerator.seconds(partial(kernel, *cases.make(op).arguments), repeats=3)

    def _check_gemm(self, test: GemmTest, gemm: Gemm, backend: GemmBackend) -> str:
        return require_within(test.error(gemm), tolerance(self._shapes.dtype) + backend.tolerance)

    def _time_gemm(self, test: GemmTest, gemm: Gemm, inputs: int, is_decode: bool) -> float:
        if self._accelerator.skips_timing:
            return _UNTIMED
        run = partial(gemm.run, test.activations(4 if is_decode else self._prefill_rows, inputs))
        if not (is_decode and self._graphs):
            return self._accelerator.seconds(run, repeats=8)
        run()  # a decode step is replayed, so the cost of launching must not decide
        graph = GraphCapturer(self._accelerator).capture(lambda: [run() for _ in range(4)])
        return self._accelerator.seconds(graph.replay, repeats=20) / 4


def rank_shapes(deployment: Deployment, shard: Shard) -> Shapes:
    config, deltanet = deployment.config, deployment.config.deltanet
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
        dtype=getattr(torch, deployment.dtype),
        kv_dtype=getattr(torch, PoolLayout(config, deployment.settings, shard, deployment.dtype).kv_dtype),
        state_dtype=getattr(torch, deployment.settings.state_dtype),
    )
