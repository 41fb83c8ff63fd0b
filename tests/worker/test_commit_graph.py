"""The graph that commits accepted drafts before a snapshot. A replay runs the work again, unless it is spoilt."""

from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from tandem.contracts.step import CacheCopy, CopyKind
from tandem.worker.warmup import Warmup
from tests.support.models.checkpoints import write_checkpoint
from tests.support.rig import DEPTH, Rig, Run
from tests.support.served import ids

ROUND_TRIP = [(CopyKind.SAVE, (1, 0)), (CopyKind.RESTORE, (0, 1))]


@pytest.mark.parametrize("sound", [True, False])
def test_a_snapshot_holds_accepted_drafts_whether_or_not_its_graph_is_sound(tmp_path, sound):
    rig, replays = Rig(write_checkpoint(tmp_path)), []
    rank = rig.rank

    def capture(work):
        if getattr(work, "__self__", None) is not rank.cache_transfer:
            return SimpleNamespace(replay=work)
        return SimpleNamespace(replay=lambda: replays.append(sound and work()))

    capacity, capturer = replace(rank.decode._capacity, prefill_graph_rows=(32,)), SimpleNamespace(capture=capture)
    warmup = Warmup(rank, rank._groups, capacity, lambda _: None)
    with torch.inference_mode():
        assert warmup.decode_graphs(capturer).passed
        check = warmup.prefill_graphs(capturer)
    assert check.passed == sound and bool(rank.cache_transfer.commit_graph) == sound
    assert rank.decode.graphs
    assert sound or "commits drafts" in check.detail

    replays.clear()
    answer = Run(rig, ids(30)).prefill().generate_without_drafts(8).output
    saved = Run(rig, ids(30), slot=1).prefill()
    saved.force([True] * DEPTH, answer)
    rig.step(cache_copies=[CacheCopy(kind, *places, saved.position) for kind, places in ROUND_TRIP])
    saved.generate_without_drafts(4).assert_matches_transformers()
    assert len(replays) == sound
