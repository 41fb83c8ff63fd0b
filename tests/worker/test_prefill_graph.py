"""Short prefills in padded graphs. The reference kernels cannot be captured, so a replay runs the work again."""

from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from tandem.model.linear import Linear
from tandem.worker.warmup import Warmup
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.dflash import write_dflash
from tests.support.rig import SLOTS, Rig, Run
from tests.support.served import ids


@pytest.fixture
def rig(tmp_path):
    return Rig(write_checkpoint(tmp_path))


@torch.inference_mode()
def capture(rig, replay):
    """`replay` is given the captured work."""
    capacity = replace(rig.rank.decode._capacity, prefill_graph_rows=(32, 128), snapshots=0)
    capturer = SimpleNamespace(capture=lambda work: SimpleNamespace(replay=lambda: replay(work)))
    return Warmup(rig.rank, rig.rank._groups, capacity, lambda _: None).prefill_graphs(capturer)


def test_padded_prefills_mixed_with_eager_ones_match_transformers(rig):
    replayed = []
    assert capture(rig, lambda work: (replayed.append(work.__self__.rows), work())).passed
    replayed.clear()
    rig.fill_pools_with_nan()
    with torch.inference_mode():
        for graph in rig.rank.prefill.graphs:
            graph._residual.fill_(torch.nan)
    steps = [(1, 20), (63, 65), (70, 100), (16, 17)]
    runs = [Run(rig, ids(sum(step[slot] for step in steps) + 1, seed=slot), slot=slot) for slot in range(SLOTS)]
    for lengths in steps:
        outputs = rig.step(chunks=[run.next_chunk(length) for run, length in zip(runs, lengths, strict=True)])
        for run, output in zip(runs, outputs, strict=True):
            run.rows += output.logprobs
    assert replayed == [32, 128, 128]
    for run in runs:
        run.generate(6).assert_matches_transformers()


@pytest.fixture(params=["MTP", "DFlash2"])
def drafting_rig(request, tmp_path):
    """Makes a new one at each call."""
    for name in ("model", "draft"):
        (tmp_path / name).mkdir()
    model = write_checkpoint(tmp_path / "model")
    draft_model = str(write_dflash(tmp_path / "draft", model)) if request.param == "DFlash2" else None
    return lambda: Rig(model, draft_model=draft_model)


def test_after_a_graph_the_drafters_gemms_meet_only_row_counts_that_warmup_ran(drafting_rig, monkeypatch):
    rig, seen, run = drafting_rig(), set(), Linear.__call__
    monkeypatch.setattr(Linear, "__call__", lambda self, x, is_decode: (seen.add(len(x)), run(self, x, is_decode))[1])
    assert capture(rig, lambda work: work()).passed
    warmed = seen.copy()
    seen.clear()
    sequence = Run(rig, ids(200))
    for length in (7, 33, 99):
        rig.step(chunks=[replace(sequence.next_chunk(length), logprobs=None)])
    assert seen == {32, 128} <= warmed


def test_padding_does_not_reach_the_drafters_state(drafting_rig):
    eager, padded = drafting_rig(), drafting_rig()
    assert capture(padded, lambda work: work()).passed
    for rig in (eager, padded):
        rig.fill_pools_with_nan()
        runs = [Run(rig, ids(200, seed=slot), slot=slot) for slot in range(SLOTS)]
        for lengths in [(1, 20), (90, 9)]:
            rig.step(chunks=[run.next_chunk(length) for run, length in zip(runs, lengths, strict=True)])
    expected, found = (
        {name: pool for name, pool in (state.slots | state.pages).items() if name.startswith(("mtp.", "dflash."))}
        for state in (eager.rank.state, padded.rank.state)
    )
    assert any(pool.isfinite().any() for pool in expected.values())
    torch.testing.assert_close(found, expected, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_a_graph_that_replays_wrongly_is_not_used(rig):
    check = capture(rig, lambda work: None)
    assert not check.passed and "differs from eager" in check.detail
    assert rig.rank.prefill.graphs == []
    Run(rig, ids(20)).prefill().generate(4).assert_matches_transformers()
