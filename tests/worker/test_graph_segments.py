"""The plan's count of graph segments, against a rank that records its graphs as a card does."""

import gc

import pytest
import torch
from msgspec.structs import replace

from benchmarks.support.lone_rank import prepare_unprobed, started_with_prompt_peer
from tandem.contracts.deployment import Transports
from tandem.device.graphs import GraphCapturer
from tandem.errors import TandemError
from tandem.model.vision import VisionTower
from tandem.placement.decode_shapes import reduced_shapes
from tandem.placement.graph_segments import SegmentCounter
from tandem.settings import EngineSettings
from tandem.worker.warmup import Warmup
from tests.e2e.test_miniature import slow
from tests.support.models.checkpoints import MOE, write_checkpoint
from tests.support.models.dflash import write_dflash
from tests.support.rig import Rig, Run
from tests.support.served import ids
from tests.support.stand_in_card import record_graphs, use_kernels_that_need_no_compiler


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), layers=2, vision=True)


@pytest.fixture
def start(model, monkeypatch):
    """Starts rank 0 on the `shm` link. Returns its deployment, its runner, its `Ready` and its live segments."""
    record_graphs(monkeypatch.setattr)
    use_kernels_that_need_no_compiler(monkeypatch.setattr)
    capturers, capture = set(), GraphCapturer.capture
    monkeypatch.setattr(GraphCapturer, "capture", lambda self, work: (capturers.add(self), capture(self, work))[1])

    def start_rank(tp, limit, folder=model, **flags):
        sizes = {"max_num_seqs": 2, "max_model_len": 128, "tensor_parallel_size": tp, "dtype": "float32"}
        deployment = prepare_unprobed(EngineSettings(str(folder), devices=("cpu",) * tp, **sizes, **flags))
        capacity = deployment.capacity
        shapes = reduced_shapes(2, capacity.depths, capacity.max_copy_tokens, most=3)
        deployment = replace(
            deployment,
            capacity=replace(capacity, decode_shapes=shapes, prefill_graph_rows=(32,)),
            placements=tuple(replace(placement, graph_segments=limit) for placement in deployment.placements),
        )
        runner, ready = started_with_prompt_peer(deployment, Transports("shm"))
        gc.unfreeze()
        return deployment, runner, ready, sum(capturer.num_segments for capturer in capturers)

    return start_rank


@slow
def test_a_mixture_of_experts_without_triton_has_the_graphs_of_a_dense_model(start, tmp_path):
    deployment, runner, ready, captured = start(1, limit=1200, folder=write_checkpoint(tmp_path, layers=2, **MOE))
    counter = SegmentCounter(deployment.config, deployment.placements[0].shard, False, attention_breaks=True)
    assert runner.prefill.graphs and all(check.passed for check in ready.checks)
    assert captured == counter.total(deployment.capacity) + 1  # The delta rule breaks the prefill's graph once.


@pytest.mark.parametrize(("tp", "drafter"), [(2, "MTP"), (2, "DFlash2"), (1, "MTP")])
def test_a_rank_captures_as_many_segments_as_predicted(start, model, tmp_path, tp, drafter):
    flags = {"draft_model": str(write_dflash(tmp_path, model))} if drafter == "DFlash2" else {}
    deployment, runner, ready, captured = start(tp, limit=1200, screen_head=True, **flags)
    assert runner.decode.screened_head and all(check.passed for check in ready.checks)
    counter = SegmentCounter(deployment.config, deployment.placements[0].shard, tp > 1, attention_breaks=True)
    # Without Triton, the delta rule also breaks a prefill's graph. The plan leaves no room for that.
    assert captured == counter.total(deployment.capacity) + deployment.config.layers.count("deltanet")


def test_a_rank_with_more_graph_breaks_than_planned_stays_within_the_plan(start):
    deployment, runner, ready, captured = start(tp=2, limit=70)
    assert captured <= 70
    one_stream = deployment.capacity.shape_for([1])
    kept = {shape for shape, _ in runner.decode.graphs}
    assert one_stream in kept and len(kept) == 2
    assert any(check.detail.endswith("for lack of memory for graphs: 1") for check in ready.checks)


def test_the_rehearsal_encodes_the_largest_image_and_leaves_the_rank_sound(model, monkeypatch):
    rig, sizes, encode = Rig(model), [], VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda self, x: (sizes.append(x.shape[:2].numel()), encode(self, x))[1])
    warmup = Warmup(rig.rank, rig.rank._groups, rig.rank.decode._capacity, lambda _: None)
    with torch.inference_mode():
        warmup.rehearse()
    assert sizes == [rig.rank.model.context.config.vision.max_pixels]
    Run(rig, ids(20)).prefill().generate(4).assert_matches_transformers()

    def out_of_memory(*_):
        raise torch.OutOfMemoryError("XPU out of memory")

    monkeypatch.setattr(VisionTower, "encode", out_of_memory)
    with torch.inference_mode(), pytest.raises(TandemError, match=r"256 tokens.*out of memory.*--language-model-only"):
        warmup.rehearse()
