"""Short prefills in padded graphs. The reference kernels cannot be captured, so a replay runs the work again."""

from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from tandem.worker.warmup import Warmup
from tests.support.checkpoints import write_checkpoint
from tests.support.dflash import write_dflash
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
    assert capture(rig, lambda work: (replayed.append(work.__self__._rows), work())).passed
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


@pytest.mark.parametrize("dflash", [False, True], ids=["MTP", "DFlash2"])
def test_the_drafter_meets_each_chunk_size_of_the_graphs_before_serving(tmp_path, monkeypatch, dflash):
    for name in ("model", "draft"):
        (tmp_path / name).mkdir()
    model, seen = write_checkpoint(tmp_path / "model"), set()
    rig = Rig(model, draft_model=str(write_dflash(tmp_path / "draft", model)) if dflash else None)
    observe = rig.rank.drafter.observe
    monkeypatch.setattr(rig.rank.drafter, "observe", lambda rows: (seen.add(len(rows.hidden)), observe(rows)))
    assert capture(rig, lambda work: work()).passed
    assert seen >= {64, 128}
    Run(rig, ids(70)).prefill().generate(4).assert_matches_transformers()


def test_a_graph_that_replays_wrongly_is_not_used(rig):
    check = capture(rig, lambda work: None)
    assert not check.passed and "differs from eager" in check.detail
    assert rig.rank.prefill.graphs == []
    Run(rig, ids(20)).prefill().generate(4).assert_matches_transformers()
