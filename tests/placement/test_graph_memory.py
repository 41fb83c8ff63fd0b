"""The driver's memory for graphs, for the 27B on two Arc Pro B70s."""

import pytest

from tandem.contracts.deployment import Transports
from tandem.placement.graph_segments import SegmentCounter
from tandem.placement.memory_plan import PlannedCard, plan_memory
from tests.support.models.configs import HYBRID_FP8, describe

MIB = 2**20
B70S = [PlannedCard(f"xpu:{index}", 32656 * MIB) for index in range(2)]
POLLING, XCCL = Transports("shm-polling", in_graphs=True), Transports("device", in_graphs=True)
SEGMENTED = [Transports("shm"), Transports("shm-staged"), Transports("gloo", "gloo"), Transports("device")]


@pytest.fixture
def plan(tmp_path):
    def make(link, tp=2, **flags):
        checkpoint, settings = describe(tmp_path, HYBRID_FP8, **flags)
        return checkpoint.config, plan_memory(checkpoint, settings, B70S, tp, 2 // tp, link=link)

    return make


@pytest.mark.parametrize(
    ("link", "tp", "compiler", "flags"),
    [
        (POLLING, 2, True, {}),
        (XCCL, 2, True, {}),
        (XCCL, 2, False, {}),
        (None, 1, True, {}),
        (None, 1, False, {}),
        *((link, 2, True, {}) for link in SEGMENTED),
        (SEGMENTED[0], 2, False, {}),
        (SEGMENTED[0], 2, True, {"max_num_seqs": 64, "max_model_len": 32768}),
        (SEGMENTED[0], 2, True, {"gpu_memory_utilization": 0.95}),
    ],
)
def test_graphs_and_everything_else_fit_the_allowed_share_of_each_card(plan, link, tp, compiler, flags):
    config, result = plan(link, tp, **flags)
    assert result.capacity.max_num_seqs >= flags.get("max_num_seqs", 8)
    segmented = link in SEGMENTED
    for rank in result.ranks:
        counter = SegmentCounter(config, rank.shard, segmented, attention_breaks=not compiler)
        # Without a compiler, a rank is sure to have room for the decodes' graphs only.
        needed = counter.total(result.capacity) if compiler else counter.decodes(result.capacity)
        assert needed <= rank.graph_segments <= 1200
        others = rank.planned_bytes + rank.working_bytes + rank.reserve_bytes
        assert others + rank.graph_segments * 1.25 * MIB <= flags.get("gpu_memory_utilization", 0.9) * 32656 * MIB


@pytest.mark.parametrize("max_num_seqs", [8, 10, 64])
@pytest.mark.parametrize("drafts", [None, 0, 3])
def test_on_a_segmented_link_the_common_steps_have_no_padding_rows(plan, max_num_seqs, drafts):
    flags = {"max_num_seqs": max_num_seqs, "max_model_len": 8192, "num_speculative_tokens": drafts}
    capacity = plan(SEGMENTED[0], **flags)[1].capacity
    for streams in (1, 4, 8):
        for query_len in (1, 4) if drafts is None else (drafts + 1,):
            assert capacity.shape_for([query_len] * streams).rows == streams * query_len


def test_steps_that_are_not_segmented_keep_all_their_shapes(plan):
    flags = {"max_num_seqs": 16, "max_model_len": 8192}
    whole = [plan(POLLING, **flags), plan(XCCL, **flags), plan(SEGMENTED[0], tp=1, **flags)]
    eager = plan(SEGMENTED[0], enforce_eager=True, **flags)
    assert [len(result.capacity.decode_shapes) for _, result in [*whole, eager]] == [14] * 4
    assert [rank.graph_bytes for rank in eager[1].ranks] == [0, 0]
    assert len(plan(SEGMENTED[0], **flags)[1].capacity.decode_shapes) == 7
