"""Builds the candidates for each of a rank's kernels, and lets the autotuner choose among them.

A candidate's self-test compares it with the reference, at the model's shapes and on the user's card. Its time is then
adjusted by the handicaps below, so that a small gain in speed does not cost the graphs or batch invariance.
"""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial

import msgspec
import torch

from tandem.contracts.components import GEMM, MOE, KernelCandidate, KernelKey
from tandem.contracts.deployment import CheckResult, Deployment
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.parallel import ParallelGroups
from tandem.kernels import backends
from tandem.kernels.backends import REFERENCE, Backend
from tandem.kernels.gemm import REFERENCE_GEMM, SKINNY_ROWS, Gemm, GemmBackend, RowClass, concatenated
from tandem.kernels.head import Rescore
from tandem.kernels.matrix import Matrix, Weight
from tandem.kernels.moe import Experts, MoeBackend, MoeKernel
from tandem.kernels.ops import PREFILL_ATTENTION, Ops
from tandem.kernels.reference.moe import REFERENCE_MOE
from tandem.kernels.selftest.compare import describe, relative_error, require_within, tolerance
from tandem.kernels.selftest.gemm import GemmTest
from tandem.kernels.selftest.moe import MoeTest
from tandem.kernels.selftest.ops import REFERENCE_ON_CPU, OpTestCases, Shapes
from tandem.worker.autotune import Autotuner, Candidate
from tandem.worker.graph_break import GraphBreak

_CHECKED_ROWS = {"decode": (1, 3, 7, 13), "batched decode": (30, 60, 140), "prefill": (129, 256)}
"""The row counts at which a GEMM is tested, besides the most rows of its class. Together they use every tile size.

From 129 or 161 rows to 256 or 288, depending on the shape, oneDNN takes a kernel that needs the OpenCL driver.
"""
_COARSE_TOLERANCE = 0.02
"""The relative error allowed in a `coarse` test case, whose results are rounded to FP8."""
_TIMED_ROWS = {"decode": 4, "batched decode": 64}
_INVARIANCE_HANDICAP = 1.5
"""The factor on the time of the reference and of oneDNN's decode GEMMs, which are not batch-invariant.

The Triton decode kernels are batch-invariant in steps of up to 16 rows (see docs/performance.md).
"""
_BANDWIDTH_HANDICAP = 1.05
"""The smaller factor for a large matrix on a card, where speed matters more: reading those is most of a step."""
_LARGE_MATRIX_BYTES = 4 << 20
_MARGIN_SECONDS = 1e-5
"""Added to the reference's time, so that timing noise does not decide among very short kernels."""
_GRAPH_BREAK_SECONDS = 1.0
"""Added to the time of a decode kernel that breaks the graph. Such a kernel then serves only as a last resort."""
_UNTIMED = 1e-3
"""The time of every candidate on a device that skips timing. The first correct candidate then wins."""


class KernelSelector:
    """Chooses the kernel for each operation and each weight matrix of one rank, and lists the choices."""

    def __init__(
        self,
        deployment: Deployment,
        accelerator: Accelerator,
        groups: ParallelGroups,
        autotuner: Autotuner,
        capturer: GraphCapturer | None,
    ) -> None:
        """Load the backends. `capturer` is None if steps will run without graphs."""
        self._accelerator = accelerator
        self._groups = groups
        self._autotuner = autotuner
        self._capturer = capturer
        self._prefill_rows = min(max(deployment.capacity.max_chunk_tokens, 2 * SKINNY_ROWS), 2048) + 3
        self._decode_rows = max(shape.rows for shape in deployment.capacity.decode_shapes)
        self._missing_libraries: list[str] = []
        self._choices: list[KernelCandidate] = []
        self._backends: list[Backend] = []
        if deployment.settings.kernels == "auto":
            self._load_backends(deployment)
        self._backends.append(REFERENCE)
        # All layers share one graph break, and so its buffer.
        self._reference_moe = GraphBreak(capturer, REFERENCE_MOE.run) if capturer else REFERENCE_MOE.run

    @property
    def names(self) -> dict[str, str]:
        """Return the backends that serve each operation and each kind of GEMM, for `/status`."""
        chosen: dict[str, set[str]] = {}
        for choice in self._choices:
            chosen.setdefault(str(choice.key.without_shape()), set()).add(choice.backend)
        return {kind: ", ".join(sorted(names)) for kind, names in chosen.items()}

    @property
    def fingerprint(self) -> str:
        """Return a hash of all choices, for `Ready.arithmetic`."""
        return hashlib.sha256(msgspec.json.encode(self._choices)).hexdigest()

    @property
    def rescore_kernels(self) -> list[tuple[Backend, Rescore]]:
        """Return the candidates for rescoring. The reference copies the whole head, so cards do not get that one."""
        usable = self._backends[:-1] if self._accelerator.is_card else self._backends
        return [(backend, backend.rescore) for backend in usable if backend.rescore]

    def select_ops(self, shapes: Shapes, used: Iterable[str], draft_model: bool = False) -> Ops:
        """Choose a kernel for each operation in `used`. The other operations keep their reference."""
        return Ops(**{op: self._select_op(KernelKey(op, draft_model=draft_model), shapes) for op in used})

    def select_gemm(self, dtype: torch.dtype, weight: Weight, rows: RowClass, mutable: bool = False) -> Gemm:
        """Choose the GEMM for this weight and row class. All ranks of the stage must call this together."""
        matrices = [weight] if isinstance(weight, Matrix) else list(weight)
        # Another rank's share of the weight may consist of more matrices. Every rank must make the same number of
        # choices, so this rank repeats its last matrix.
        count = int(self._groups.all_max([len(matrices)])[0])
        padded = matrices + matrices[-1:] * (count - len(matrices))
        gemms = [self._select_gemm(dtype, matrix, rows, mutable) for matrix in padded]
        return gemms[0] if len(matrices) == 1 else concatenated(matrices, gemms[: len(matrices)])

    def select_moe(self, shapes: Shapes, experts: Experts, rows: RowClass) -> MoeKernel:
        """Choose the kernel for a layer's experts. All ranks of the stage must call this together."""
        assert shapes.moe is not None
        test = MoeTest(experts, shapes.moe.experts_per_token, shapes.dtype)
        offers = [(backend, offer) for backend in self._backends for offer in backend.moes]
        offers = [(backend, offer) for backend, offer in offers if offer.serves(experts, rows)]
        candidates = [
            Candidate(
                offer.name,
                partial(test.check, offer.run, self._checked_rows(rows), offer.tolerance),
                partial(self._time_moe, test, offer, rows),
                backend.fallback,
            )
            for backend, offer in offers
        ]
        gate = experts.routed.gate
        key = KernelKey(MOE, row_class=rows, format=gate.format, shape=(gate.outputs, gate.inputs))
        _, winner = offers[self.select(key, f"{shapes.dtype} {shapes.moe} {experts.layout}", candidates)]
        return self._reference_moe if winner is REFERENCE_MOE else winner.run

    def _load_backends(self, deployment: Deployment) -> None:
        """Load each kernel library. A library that does not load is reported as a failed check."""
        planned = sum(placement.planned_bytes for placement in deployment.placements)
        loaders = backends.backend_loaders(self._accelerator.kind, deployment.settings.fp8_activations, planned)
        for library, load in loaders.items():
            try:
                self._backends += load()
            except Exception as error:
                self._missing_libraries.append(str(library))
                self._autotuner.checks.append(CheckResult(library, False, describe(error)))

    def select(self, key: KernelKey, context: str, candidates: list[Candidate]) -> int:
        """Return the index of the candidate that serves, as `Autotuner.select` does, and list the choice."""
        # Kernels may be correct but slow while a library is missing. So installing the library brings a new benchmark.
        index = self._autotuner.select(key, f"{context} without {self._missing_libraries}", candidates)
        self._choices.append(KernelCandidate(key, candidates[index].name))
        return index

    def _select_op(self, key: KernelKey, shapes: Shapes) -> Callable:
        op = key.op
        fp8_cache = shapes.kv_dtype.itemsize == 1
        offers = [backend for backend in self._backends if op in backend.ops]
        if fp8_cache:
            offers = [backend for backend in offers if backend.reads_fp8_cache]
        if shapes.dtype == torch.float32:
            offers = [backend for backend in offers if op not in backend.needs_16_bits]
        candidates = [
            Candidate(
                backend.name,
                partial(self._check_op, shapes, op, backend.ops[op]),
                partial(self._time_op, shapes, op, backend),
                backend.fallback,
            )
            for backend in offers
        ]
        winner = offers[self.select(key, str(shapes), candidates)]
        if self._capturer and op in winner.needs_host:
            return GraphBreak(self._capturer, winner.ops[op])
        return winner.ops[op]

    def _select_gemm(self, dtype: torch.dtype, matrix: Matrix, rows: RowClass, mutable: bool) -> Gemm:
        bound: list[tuple[Backend, GemmBackend, Gemm]] = []
        for backend in self._backends:
            for offer in backend.gemms:
                if offer.serves(rows, mutable) and (gemm := offer.bind(matrix, dtype)):
                    bound.append((backend, offer, gemm))
        test = GemmTest(matrix, dtype, self._checked_rows(rows))
        candidates = [
            Candidate(
                offer.name,
                partial(self._check_gemm, test, gemm, offer, dtype),
                partial(self._time_gemm, test, gemm, matrix, rows, offer),
                backend.fallback,
            )
            for backend, offer, gemm in bound
        ]
        key = KernelKey(GEMM, row_class=rows, format=matrix.format, shape=(matrix.outputs, matrix.inputs))
        scale_dtype = None if matrix.scales is None else matrix.scales.dtype
        _, _, winner = bound[self.select(key, f"{dtype} {matrix.group} {scale_dtype} {mutable}", candidates)]
        return winner

    def _checked_rows(self, rows: RowClass) -> tuple[int, ...]:
        usual = _CHECKED_ROWS[rows]
        if rows == "prefill":
            return (*usual, self._prefill_rows)
        if rows == "batched decode" and self._decode_rows > max(usual):
            return (*usual, *sorted({min(self._decode_rows, 256), self._decode_rows}))
        return usual

    def _check_op(self, shapes: Shapes, op: str, kernel: Callable) -> str:
        """Compare a kernel's result with the reference's. Raises if the difference is too large."""
        on_cpu, device = op in REFERENCE_ON_CPU, self._accelerator.device
        cases = OpTestCases(shapes, device, portable=on_cpu)
        reference_cases = OpTestCases(shapes, torch.device("cpu") if on_cpu else device)
        error = 0.0
        for actual, expected in zip(cases.make_all(op), reference_cases.make_all(op), strict=True):
            found = actual.observe(kernel(*actual.arguments))
            error = max(error, relative_error(found, expected.observe(REFERENCE.ops[op](*expected.arguments))))
        if actual.exact:
            return require_within(error, 0.0)
        dtypes = [shapes.dtype, shapes.state_dtype] if "delta" in op else [shapes.dtype]
        allowed = tolerance(*dtypes)
        if actual.coarse:
            allowed = max(allowed, _COARSE_TOLERANCE)
        return require_within(error, allowed)

    def _time_op(self, shapes: Shapes, op: str, backend: Backend) -> float:
        """Return an operation's time in seconds, with its handicaps."""
        runs_eagerly = op in (*PREFILL_ATTENTION, "chunked_delta", "top_logprobs")
        needs_host = op in backend.needs_host
        seconds = _UNTIMED
        if not self._accelerator.skips_timing:
            run = partial(backend.ops[op], *OpTestCases(shapes, self._accelerator.device).make_timed(op).arguments)
            seconds = self.seconds(run, replayed=not (runs_eagerly or needs_host))
        if self._capturer and needs_host and not runs_eagerly:
            seconds += _GRAPH_BREAK_SECONDS
        if backend is REFERENCE:
            return seconds * _INVARIANCE_HANDICAP + _MARGIN_SECONDS
        return seconds

    def _check_gemm(self, test: GemmTest, gemm: Gemm, offer: GemmBackend, dtype: torch.dtype) -> str:
        return require_within(test.error(gemm), tolerance(dtype) + offer.tolerance)

    def _time_gemm(self, test: GemmTest, gemm: Gemm, matrix: Matrix, rows: RowClass, offer: GemmBackend) -> float:
        """Return a GEMM's time in seconds, with its handicap."""
        is_reference = offer is REFERENCE_GEMM
        seconds = _UNTIMED
        if not self._accelerator.skips_timing:
            x = test.activations(_TIMED_ROWS.get(rows, self._prefill_rows), matrix.inputs)
            # The reference dequantises the whole matrix. Capturing that in a graph could use up the card's memory.
            replayed = rows != "prefill" and not (is_reference and matrix.format != "dense")
            seconds = self.seconds(partial(gemm.run, x), replayed)
        loses_invariance = rows == "decode" and offer.varies_with_rows
        if not (is_reference or loses_invariance):
            return seconds
        if self._accelerator.is_card and matrix.data.nbytes >= _LARGE_MATRIX_BYTES:
            return seconds * _BANDWIDTH_HANDICAP
        return seconds * _INVARIANCE_HANDICAP + _MARGIN_SECONDS

    def _time_moe(self, test: MoeTest, offer: MoeBackend, rows: RowClass) -> float:
        """Return the time of an experts' kernel in seconds, with its handicaps. The reference breaks the graph."""
        is_reference = offer is REFERENCE_MOE
        seconds = _UNTIMED
        if not self._accelerator.skips_timing:
            run = partial(offer.run, *test.arguments(_TIMED_ROWS.get(rows, self._prefill_rows)))
            seconds = self.seconds(run, replayed=rows != "prefill" and not is_reference)
        if not is_reference:
            return seconds
        if self._capturer and rows != "prefill":
            seconds += _GRAPH_BREAK_SECONDS
        return seconds * _INVARIANCE_HANDICAP + _MARGIN_SECONDS

    def seconds(self, run: Callable[[], object], replayed: bool) -> float:
        """Time one call of `run`. Work that will be `replayed` is timed in a graph, so launch costs do not count."""
        if not (replayed and self._capturer):
            return self._accelerator.seconds(run)
        run()
        graph = GraphCapturer(self._accelerator).capture(lambda: [run() for _ in range(4)])
        return self._accelerator.seconds(graph.replay, repeats=10) / 4
