"""The kernels that a rank will use, each held to its reference at the model's shapes on the user's card."""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial

import msgspec
import torch

from tandem.contracts.components import GEMM, KernelCandidate, KernelKey
from tandem.contracts.deployment import CheckResult, Deployment
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.parallel import ParallelGroups
from tandem.kernels import backends
from tandem.kernels.backends import REFERENCE, Backend
from tandem.kernels.gemm import SKINNY_ROWS, Gemm, GemmBackend, RowClass, concatenated
from tandem.kernels.matrix import Matrix, Weight
from tandem.kernels.ops import PREFILL_ATTENTION, Ops
from tandem.kernels.selftest.compare import describe, relative_error, require_within, tolerance
from tandem.kernels.selftest.gemm import GemmTest
from tandem.kernels.selftest.ops import REFERENCE_ON_CPU, OpTestCases, Shapes
from tandem.worker.autotune import Autotuner, Candidate
from tandem.worker.graph_break import GraphBreak

_CHECKED_ROWS = {"decode": (1, 3, 7, 13), "batched decode": (30, 60, 140)}
"""Enough row counts to meet every tile size."""
_TIMED_ROWS = {"decode": 4, "batched decode": 64}
_INVARIANCE_HANDICAP = 1.5
"""Our kernels are batch-invariant and the reference is not, so it must win clearly."""
_BANDWIDTH_HANDICAP = 1.05
"""But not for a large matrix on a card: reading those is most of a step, and the reference there is the vendor's."""
_LARGE_MATRIX_BYTES = 4 << 20
_MARGIN_SECONDS = 1e-5
_GRAPH_BREAK_SECONDS = 1.0
"""Added to a decode kernel that needs the host, which then serves only if all that do not are wrong."""
_UNTIMED = 1e-3
"""The same for all, so the first right candidate wins."""


class KernelSelector:
    def __init__(
        self,
        deployment: Deployment,
        accelerator: Accelerator,
        groups: ParallelGroups,
        autotuner: Autotuner,
        capturer: GraphCapturer | None,
    ) -> None:
        """`capturer` will capture the steps, if they are to run in graphs."""
        self._accelerator = accelerator
        self._groups = groups
        self._autotuner = autotuner
        self._capturer = capturer
        self._prefill_rows = min(max(deployment.capacity.max_chunk_tokens, 2 * SKINNY_ROWS), 2048) + 3
        self._choices: list[KernelCandidate] = []
        self._backends: list[Backend] = []
        if deployment.settings.kernels == "auto":
            self._load_backends(deployment)
        self._backends.append(REFERENCE)

    @property
    def names(self) -> dict[str, str]:
        """For `/status`: the kernels that serve each operation and each kind of GEMM."""
        chosen: dict[str, set[str]] = {}
        for choice in self._choices:
            chosen.setdefault(str(choice.key.without_shape()), set()).add(choice.backend)
        return {kind: ", ".join(sorted(names)) for kind, names in chosen.items()}

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self._choices)).hexdigest()

    def select_ops(self, shapes: Shapes, used: Iterable[str], draft_model: bool = False) -> Ops:
        """Choose a kernel for each operation in `used`. The other operations keep their reference."""
        return Ops(**{op: self._select_op(KernelKey(op, draft_model=draft_model), shapes) for op in used})

    def select_gemm(self, dtype: torch.dtype, weight: Weight, rows: RowClass, mutable: bool = False) -> Gemm:
        matrices = [weight] if isinstance(weight, Matrix) else list(weight)
        # Another rank's share may fall into more formats. All must choose as often, so this one repeats its last.
        count = int(self._groups.all_max([len(matrices)])[0])
        padded = matrices + matrices[-1:] * (count - len(matrices))
        gemms = [self._select_gemm(dtype, matrix, rows, mutable) for matrix in padded]
        return gemms[0] if len(matrices) == 1 else concatenated(gemms[: len(matrices)])

    def _load_backends(self, deployment: Deployment) -> None:
        planned = sum(placement.planned_bytes for placement in deployment.placements)
        loaders = backends.backend_loaders(self._accelerator.kind, deployment.settings.fp8_activations, planned)
        for library, load in loaders.items():
            try:
                self._backends += load()
            except Exception as error:
                self._autotuner.checks.append(CheckResult(library, False, describe(error)))

    def _select(self, key: KernelKey, context: str, candidates: list[Candidate]) -> int:
        index = self._autotuner.select(key, context, candidates)
        self._choices.append(KernelCandidate(key, candidates[index].name))
        return index

    def _select_op(self, key: KernelKey, shapes: Shapes) -> Callable:
        op = key.op
        fp8_cache = shapes.kv_dtype.itemsize == 1
        offers = [one for one in self._backends if op in one.ops and (one.reads_fp8_cache or not fp8_cache)]
        candidates = [
            Candidate(
                backend.name,
                partial(self._check_op, shapes, op, backend.ops[op]),
                partial(self._time_op, shapes, op, backend),
                backend.fallback,
            )
            for backend in offers
        ]
        winner = offers[self._select(key, str(shapes), candidates)]
        if self._capturer and op in winner.needs_host:
            return GraphBreak(self._capturer, winner.ops[op])
        return winner.ops[op]

    def _select_gemm(self, dtype: torch.dtype, matrix: Matrix, rows: RowClass, mutable: bool) -> Gemm:
        offered = [(one, offer) for one in self._backends for offer in one.gemms if offer.serves(rows, mutable)]
        bound = [(backend, offer, gemm) for backend, offer in offered if (gemm := offer.bind(matrix, dtype))]
        checked = _CHECKED_ROWS.get(rows, (self._prefill_rows,))
        test = GemmTest(matrix, dtype, checked)
        candidates = [
            Candidate(
                offer.name,
                partial(self._check_gemm, test, gemm, offer, dtype),
                partial(self._time_gemm, test, gemm, matrix, rows, backend is REFERENCE),
                backend.fallback,
            )
            for backend, offer, gemm in bound
        ]
        key = KernelKey(GEMM, row_class=rows, format=matrix.format, shape=(matrix.outputs, matrix.inputs))
        context = f"{dtype} {matrix.group} {matrix.scales is not None and matrix.scales.dtype} {mutable}"
        return bound[self._select(key, context, candidates)][2]

    def _check_op(self, shapes: Shapes, op: str, kernel: Callable) -> str:
        on_cpu, device = op in REFERENCE_ON_CPU, self._accelerator.device
        mine = OpTestCases(shapes, device, portable=on_cpu).make(op)
        right = OpTestCases(shapes, torch.device("cpu") if on_cpu else device).make(op)
        found = mine.observe(kernel(*mine.arguments))
        error = relative_error(found, right.observe(REFERENCE.ops[op](*right.arguments)))
        dtypes = [shapes.dtype, shapes.state_dtype] if "delta" in op else [shapes.dtype]
        return require_within(error, 0.0 if mine.exact else max(tolerance(*dtypes), 0.02 * mine.coarse))

    def _time_op(self, shapes: Shapes, op: str, backend: Backend) -> float:
        in_prefill, needs_host = op in (*PREFILL_ATTENTION, "chunked_delta"), op in backend.needs_host
        seconds = _UNTIMED
        if not self._accelerator.skips_timing:
            run = partial(backend.ops[op], *OpTestCases(shapes, self._accelerator.device).make(op).arguments)
            seconds = self._seconds(run, replayed=not (in_prefill or needs_host))
        if self._capturer and needs_host and not in_prefill:
            seconds += _GRAPH_BREAK_SECONDS
        return seconds * _INVARIANCE_HANDICAP + _MARGIN_SECONDS if backend is REFERENCE else seconds

    def _check_gemm(self, test: GemmTest, gemm: Gemm, offer: GemmBackend, dtype: torch.dtype) -> str:
        return require_within(test.error(gemm), tolerance(dtype) + offer.tolerance)

    def _time_gemm(self, test: GemmTest, gemm: Gemm, matrix: Matrix, rows: RowClass, is_reference: bool) -> float:
        seconds = _UNTIMED
        if not self._accelerator.skips_timing:
            x = test.activations(_TIMED_ROWS.get(rows, self._prefill_rows), matrix.inputs)
            # The reference is offered for any matrix, and a graph of its unpacking could exhaust the card.
            replayed = rows != "prefill" and not (is_reference and matrix.format != "dense")
            seconds = self._seconds(partial(gemm.run, x), replayed)
        if not is_reference:
            return seconds
        if self._accelerator.is_card and matrix.data.nbytes >= _LARGE_MATRIX_BYTES:
            return seconds * _BANDWIDTH_HANDICAP
        return seconds * _INVARIANCE_HANDICAP + _MARGIN_SECONDS

    def _seconds(self, run: Callable[[], object], replayed: bool) -> float:
        """Work that will be replayed is timed in a graph, so that the cost of launching does not decide."""
        if not (replayed and self._capturer):
            return self._accelerator.seconds(run)
        run()
        graph = GraphCapturer(self._accelerator).capture(lambda: [run() for _ in range(4)])
        return self._accelerator.seconds(graph.replay, repeats=10) / 4
