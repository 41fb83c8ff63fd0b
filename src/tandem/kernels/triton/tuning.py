"""Sets the tile sizes and launch options of the Triton kernels, for each kind of card.

The values are fixed, so no kernel is tuned while the server runs. Where several tilings are listed, they race at the
first start, and later starts take the same winner.
"""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Tile:
    """The block of work that one Triton program handles at a time, and the options with which it is launched."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 1
    unroll: int = 1
    registers: int | None = None
    """A limit on each thread's registers with the narrowest batch, so that more programs fit on a processor."""
    centred: bool = False
    """The zero points are subtracted from integer weights before the multiplication, not from the sums after it."""
    tma: bool = False
    """The tensor memory accelerator (NVIDIA from Hopper on) fetches both operands. It implies `centred`."""


@dataclass(frozen=True)
class AttentionTiling:
    """Another way to divide decode attention's work. The fields have the meanings that they have in `Tuning`."""

    decode_attention: tuple[Tile, ...]
    attention_splits: int


@dataclass(frozen=True)
class Tuning:
    """All tiles and hardware features for one kind of card. `for_nvidia` and `for_intel` build one."""

    num_sms: int
    """The number of processors: streaming multiprocessors on NVIDIA, Xe cores on Intel."""
    gemm: Tile = Tile(64, 128, stages=3)
    """The weight tile: outputs by inputs."""
    packed_gemm: Tile | None = None
    """The weight tile for quantised weights and up to 16 rows. It is unrolled, because longer reads are faster.

    With four warps, 16 rows would compile to `wgmma`, which adds in another order than the kernel for 8 rows does.
    """
    rescore: Tile = Tile(32, 128, warps=2, stages=5)
    """The tile of the output head's rows that are rescored after screening. It must have the columns of `gemm`."""
    gemm_rows: tuple[int, ...] = (8, 16, 32, 64)
    """The activation tile is the smallest of these that holds the batch; a larger batch takes several."""
    split_programs: float = 1.8
    """Split-K aims at this many programs for each processor."""
    batched_split_programs: tuple[float, float] = (2.0, 3.8)
    """With 17 to 32 rows, split-K aims at this many programs for each processor: (for FP8, for other formats).

    Unpacking the weights limits the speed there, so more programs help.
    """
    grid_half_gemm: Tile | None = None
    """The weight tile of the grid formats' float16 kernel, if the card uses that kernel. A warp takes 128 inputs."""
    grid_right_gemm: Tile | None = None
    """The grid formats' weight tile, if the weights are to be the right operand. It must have 32 inputs.

    Intel's matrix engine gives each lane one output of that operand, so a lane unpacks only the weights that it needs.
    """
    grid_programs: float = 6
    """The grid formats' split-K makes at most this many programs for each processor."""
    expert_gemv: tuple[Tile, Tile] = (Tile(4, 256, warps=1), Tile(4, 256, warps=1))
    """The weight tiles of the experts' GEMV: for gate and up, and for down. Each thread takes eight inputs."""
    expert_gemv_bits: int = 32
    """The GEMV is a candidate for experts whose weights have at most this many bits."""
    decode_attention: tuple[Tile, ...] = (Tile(16, 32, stages=5), Tile(32, 32, stages=5), Tile(64, 32, stages=4))
    """Query rows (tokens times grouped heads) by keys. The smallest tile that holds a span is used.

    All tiles must have the same number of keys, so that a row's sums do not depend on the tile.
    """
    prefill_attention: Tile = Tile(128, 64, warps=8, stages=3)
    attention_splits: int = 64
    attention_run: int = 128
    """Keys go to the splits in turn, in runs of this many. A key's split depends only on its position."""
    attention_piece: int = 0
    """Above 0, attention works on transposed tiles and sums its scores over pieces of this many dims."""
    other_attention: tuple[AttentionTiling, ...] = ()
    """Tilings that race the one above at start-up, for a card on which the best tiling is not known."""
    token_warps: int = 1
    """Warps that convolve one head of one decode token."""
    head_warps: int = 8
    """Warps for a program that holds a whole head's recurrent state. Other numbers of warps round differently."""
    head_registers: int | None = None
    """The delta rule's threads use at most this many registers, so that two heads' programs fit on one processor."""
    chunked: Tile = Tile(64, 64, stages=3)
    """Value rows of the state by tokens in a chunk."""
    solve_registers: int | None = None
    """A register limit that lets one more of the chunk solver's programs onto each processor."""
    score_warps: int = 4
    """Warps for a block of logits."""
    row_warps: int = 8
    """Warps for a program that takes a whole hidden state or a whole row of logits."""
    decode_norm_warps: int = 32
    """The norm gives each row this many warps in a step of up to 16 rows. Such a step leaves warps to spare."""
    ptx: bool = False
    """Inline PTX may be used."""
    isa: str = ""
    """`ptx` or `visa`: the assembly in which fences and uncached accesses are written. The interpreter has none."""
    raw_nibbles: bool = False
    """Integer weights are multiplied as subnormal numbers, which NVIDIA's cards take at full speed."""
    pdl: bool = False
    """A kernel is launched while its predecessor still runs, and waits for it (NVIDIA from Hopper on)."""
    tma: bool = False
    """The card has a tensor memory accelerator."""
    large_registers: str | None = None
    """Intel's `grf_mode` for the matrix kernels."""

    plain: bool = False
    """Use half the warps, no pipelining, and no scans in the sampler. This gives the compiler simpler layouts."""

    def simplified(self) -> "Tuning":
        """Return the fallback tuning, for a compiler that fails on the usual one.

        It never has more warps than score tiles, because that combination has crashed Intel's compiler.
        """
        small, weights = Tile(16, 32, warps=8), Tile(32, 64, warps=8)
        plain = replace(self, gemm=weights, rescore=weights, grid_half_gemm=None, grid_right_gemm=None, plain=True)
        return replace(plain, decode_attention=(small,), prefill_attention=small)

    def attention_rivals(self) -> dict[str, "Tuning"]:
        """Return this tuning with each of `other_attention`, named by its largest tile and its number of splits."""
        rivals = {}
        for other in self.other_attention:
            tiles, splits = other.decode_attention, other.attention_splits
            name = f"{tiles[-1].rows}x{tiles[-1].columns} in {splits} splits"
            rivals[name] = replace(self, decode_attention=tiles, attention_splits=splits)
        return rivals

    def gemm_tile(self, weights: str, grouped: bool, rows: int, programs: int) -> Tile:
        """Return the weight tile for a GEMM of `rows` activation rows that is launched as `programs` programs.

        `weights` is the weight format. `grouped` means that each weight row has several scales.
        """
        full = programs >= 3.8 * self.num_sms
        if self.packed_gemm is None or weights == "dense":
            return self.gemm
        if weights == "int8" and rows <= 16:
            return replace(self.gemm if rows <= 8 else self.packed_gemm, columns=256, unroll=1, centred=True)
        if weights == "int8":
            return replace(self.gemm, centred=True)
        # Scaling a tile's sum waits for the matrix unit. With TMA and no such wait, Triton 3.6 has given wrong sums.
        if rows > 16 and self.tma and grouped:
            # The fewer programs share a processor, the further ahead each program must read.
            reads_further = rows <= 32 and (weights == "int4" or not full)
            return replace(self.gemm, tma=True, stages=4 if reads_further else 3)
        if rows > 32 and weights == "int4":
            return Tile(64, 64, stages=4, centred=True)
        if rows > 16:
            return replace(self.gemm, centred=weights == "int4")
        # If the larger tile still fills the card, it is faster, because it reads the activations less often.
        return self.gemm if weights != "int4" and rows <= 8 and full else self.packed_gemm

    def gemm_programs(self, weights: str, rows: int) -> float:
        """Return the number of programs for each processor that split-K aims at."""
        if not 16 < rows <= 32:
            return self.split_programs
        for_fp8, for_others = self.batched_split_programs
        return for_fp8 if weights == "fp8_block" else for_others

    def walk_registers(self, programs: int, query_len: int) -> int | None:
        """Return the register limit for the delta rule's walk over spans of up to `query_len` tokens, if any.

        A few long walks get no limit. With the limit, the card puts two of them on one processor and leaves other
        processors idle. The limit changes no result.
        """
        few_long_walks = programs <= self.num_sms and query_len > 1
        return None if few_long_walks or self.plain else self.head_registers

    def launch(self, warps: int, stages: int = 1, matrix: bool = False, registers: int | None = None) -> dict[str, Any]:
        """Return the keyword arguments of a kernel launch. `matrix` marks a kernel that uses the matrix engines."""
        if self.plain:
            warps, stages = max(warps // 2, 1), 1
        options: dict[str, Any] = {"num_warps": warps, "num_stages": stages, "PDL": self.pdl}
        if self.pdl:
            options["launch_pdl"] = True
        if registers:
            options["maxnreg"] = registers
        if matrix and self.large_registers:
            options["grf_mode"] = self.large_registers
        return options


def for_nvidia(num_sms: int, generation: int, shared_bytes: int) -> Tuning:
    """Return the tuning for an NVIDIA card. `generation` is the major number of its compute capability."""
    tuning = Tuning(
        num_sms,
        packed_gemm=Tile(32, 128, warps=2, stages=3, unroll=2),
        grid_half_gemm=Tile(32, 256, warps=2, stages=2, registers=96),
        grid_programs=17,
        expert_gemv=(Tile(4, 512, warps=2), Tile(8, 256, warps=1)),
        expert_gemv_bits=6,
        head_registers=128,
        solve_registers=168,
        ptx=True,
        isa="ptx",
        raw_nibbles=True,
        pdl=generation >= 9,
        tma=generation == 9,
    )
    if shared_bytes < 200_000:
        tuning = replace(tuning, chunked=Tile(64, 64, stages=2), prefill_attention=Tile(64, 32, stages=3))
        return replace(tuning, decode_attention=(Tile(16, 32, stages=3), Tile(32, 32, stages=3)))
    return replace(tuning, gemm_rows=(*tuning.gemm_rows, 128))


def for_intel(num_sms: int, large_registers: str = "256") -> Tuning:
    """Return the tuning for an Intel Arc card. These tiles compile for the B70, but have never been timed on one."""
    return Tuning(
        num_sms,
        gemm=Tile(64, 64, warps=8, stages=2),
        rescore=Tile(64, 64, warps=8, stages=2),
        gemm_rows=(16, 32),
        split_programs=4,
        batched_split_programs=(4, 4),
        grid_right_gemm=Tile(128, 32, warps=8, stages=2),
        decode_attention=(Tile(32, 32, warps=16),),
        prefill_attention=Tile(64, 32, warps=32),
        attention_piece=64,
        attention_splits=32,
        # Eight rows of six grouped heads take two tiles of 32 rows, and each reads the keys. A tile of 64 reads once.
        # Larger tiles, or these with more warps, spill registers with an FP8 cache.
        other_attention=(
            AttentionTiling((Tile(32, 16, warps=16), Tile(64, 16, warps=32)), attention_splits=32),
            AttentionTiling((Tile(32, 16, warps=16), Tile(64, 16, warps=32)), attention_splits=16),
            AttentionTiling((Tile(32, 32, warps=16),), attention_splits=16),
            AttentionTiling((Tile(32, 32, warps=16),), attention_splits=64),
        ),
        token_warps=4,
        head_warps=32,
        chunked=Tile(64, 32, warps=8),
        score_warps=16,
        row_warps=16,
        decode_norm_warps=16,
        isa="visa",
        large_registers=large_registers,
    )
