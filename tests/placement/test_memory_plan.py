import json
import math
import subprocess
import sys

import pytest

from tandem.errors import TandemError
from tandem.placement.memory_plan import DoesNotFit, PlannedCard, plan_memory
from tests.support.models.configs import HYBRID, HYBRID_FP8, LLAMA, describe
from tests.support.shared import SHARED, needs_shared

GIB = 2**30
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {"-:.*mtp.*": {}}}


@pytest.fixture
def plan(tmp_path):
    def make(document=HYBRID_FP8, tp=2, pp=1, cards=None, **flags):
        cards = cards or [PlannedCard(f"xpu:{index}", 32 * GIB) for index in range(tp * pp)]
        return plan_memory(*describe(tmp_path, document, **flags), cards, tp, pp)

    return make


def test_two_cards_hold_800_000_tokens(plan):
    result = plan(kv_cache_dtype="fp8", max_num_seqs=4, gpu_memory_utilization=0.95, screen_head=False)
    assert result.kv_tokens >= 800_000
    assert (result.capacity.max_model_len, result.dtype) == (262144, "float16")
    for rank in result.ranks:
        assert rank.kv_token_bytes == 17 * 2 * 2 * 256
        assert 0 <= rank.budget_bytes - rank.total_bytes < 64 * rank.kv_token_bytes + 2**24


def test_state_is_counted_as_the_runtime_allocates_it(plan):
    result = plan(max_num_seqs=4, max_model_len=6400, prefix_snapshots=3)
    recurrent, channels = 24 * 128 * 128 * 4, 5120
    slot = 48 * (recurrent + (3 + 2 * 16) * (channels * 2 + 2 * 24 * 4)) + 4 * 100 + 8 * 248320 + 96 + 5120 * 2
    snapshot = 48 * (recurrent + 3 * channels * 2) + 5120 * 2
    assert result.ranks[0].state_bytes == 6 * slot + 3 * snapshot


@needs_shared
def test_the_config_alone_predicts_the_real_checkpoints_bytes(plan):

    folder = SHARED / "qwen3.8-27b" / "fp8"
    rows = [line.split("\t") for line in (folder / "tensors.tsv").read_text().splitlines()]
    stored = sum(math.prod(map(int, shape.split(","))) * (2 if dtype == "BF16" else 1) for _, dtype, shape, _ in rows)
    result = plan(json.loads((folder / "config.json").read_text()), 1, 1, [PlannedCard("cuda:0", 80 * GIB)])
    head_copies = (49152 + 248320) * (2560 + 3 * 40)
    assert result.ranks[0].weight_bytes - head_copies == pytest.approx(stored, rel=0.001)


def test_the_low_bit_head_is_planned_only_where_it_leaves_the_kv_cache_enough(plan):
    def screens(gib, **flags):
        return plan(tp=1, pp=1, cards=[PlannedCard("xpu:0", gib * GIB)], quantization="int4", **flags).ranks[0]

    assert screens(48).may_screen_head and not screens(48, screen_head=False).low_bit_head
    assert not screens(32).low_bit_head and screens(32, max_model_len=65536).may_screen_head
    assert not screens(28, max_model_len=8192).low_bit_head and screens(28, screen_head=True).may_screen_head
    longest = plan(screen_head=False, max_model_len=None, gpu_memory_utilization=0.8, max_num_seqs=1).capacity
    exact_fit = {"kv_cache_tokens": (longest.pages - 1) * 64, "gpu_memory_utilization": 0.8, "max_num_seqs": 1}
    assert not plan(**exact_fit).ranks[0].low_bit_head


@pytest.mark.parametrize("pp", [2, 3, 4])
def test_stages_are_balanced_by_bytes(plan, pp):
    result = plan(tp=1, pp=pp)
    sizes = [rank.weight_bytes for rank in result.ranks]
    assert max(sizes) < 1.1 * min(sizes)
    assert [layer for shard in result.shards for layer in range(*shard.layers)] == list(range(64))


def test_a_larger_card_takes_more_layers_and_a_partition_is_obeyed(plan):
    uneven = plan(tp=1, pp=2, cards=[PlannedCard("xpu:0", 48 * GIB), PlannedCard("xpu:1", 24 * GIB)])
    assert uneven.ranks[0].weight_bytes == pytest.approx(2 * uneven.ranks[1].weight_bytes, rel=0.1)
    assert [shard.layers.size for shard in plan(tp=1, pp=2, layer_partition=(30, 34)).shards] == [30, 34]


@pytest.mark.parametrize(
    ("document", "tp", "heads", "kv_heads"),
    [
        (LLAMA, 2, [(0, 6), (6, 9)], [(0, 2), (2, 3)]),
        (LLAMA, 6, [(0, 2), (2, 3), (3, 5), (5, 6), (6, 8), (8, 9)], [(0, 1), (0, 1), (1, 2), (1, 2), (2, 3), (2, 3)]),
        (HYBRID_FP8, 3, [(0, 12), (12, 18), (18, 24)], [(0, 2), (2, 3), (3, 4)]),
    ],
)
def test_heads_follow_the_kv_head_that_they_read(plan, document, tp, heads, kv_heads):
    shards = plan(document, tp).shards
    assert [shard.heads for shard in shards] == heads
    assert [shard.kv_heads for shard in shards] == kv_heads
    assert all(edge % 128 == 0 for shard in shards for edge in shard.mlp)
    assert all(shard.value_heads.size == 3 * shard.key_heads.size for shard in shards)
    assert len({shard.vocab.size for shard in shards}) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"document": LLAMA, "tp": 4}, r"9 attention heads with 3 KV heads.*4.*1, 2, 3, 6, 9"),
        ({"document": LLAMA, "tp": 1, "pp": 31}, "30 layers"),
        ({"tp": 1, "pp": 2, "layer_partition": (30, 30)}, "add up to the model's 64"),
        ({"tp": 1, "pp": 2, "layer_partition": (64,)}, "2 pipeline stages"),
        ({"max_model_len": 300_000}, "YaRN"),
        ({"max_model_len": 4096, "kv_cache_tokens": 1024}, "1,024 tokens cannot hold one sequence of 4,096"),
        ({"num_speculative_tokens": 16}, "0 to 15"),
        ({"gpu_memory_utilization": float("nan")}, "--gpu-memory-utilization"),
    ],
)
def test_impossible_requests_are_refused_with_the_numbers(plan, arguments, cause):
    with pytest.raises(TandemError, match=cause):
        plan(**arguments)


def test_the_default_context_is_the_longest_that_fits(plan):
    result = plan(HYBRID_FP8, gpu_memory_utilization=0.7, max_num_seqs=1)
    longest = result.capacity.max_model_len
    assert longest < 262144 and f"{longest:,}" in result.notes[0]
    with pytest.raises(DoesNotFit, match=f"--max-model-len {longest};.*--kv-cache-dtype fp8"):
        plan(HYBRID_FP8, gpu_memory_utilization=0.7, max_num_seqs=1, max_model_len=longest + 64)


def test_what_a_refusal_suggests_does_fit(plan):
    with pytest.raises(DoesNotFit, match=r"xpu:0 needs \d+\.\d+ GiB.*--quantization int4; \d cards"):
        plan(HYBRID, tp=1)
    assert plan(HYBRID, tp=1, quantization="int4").kv_tokens > 1024
    with pytest.raises(DoesNotFit, match=r"any one of: --quantization int4; 2 cards"):
        plan(HYBRID_FP8, tp=1)
    assert plan(HYBRID_FP8, tp=1, quantization="int4").kv_tokens > 65536


@pytest.mark.parametrize(
    ("arguments", "context"),
    [
        ({"max_num_seqs": 256}, 262144),
        ({"max_num_seqs": 256, "max_model_len": 8192}, 8192),
        ({"max_num_seqs": 256, "kv_cache_tokens": 320_000}, 262144),
        (
            {"document": HYBRID | {"quantization_config": GPTQ}, "tp": 1, "max_model_len": 131072, "max_num_seqs": 64}
            | {"gpu_memory_utilization": 0.88, "kv_cache_dtype": "fp8", "num_speculative_tokens": 4},
            131072,
        ),
    ],
)
def test_max_num_seqs_is_a_ceiling_that_gives_way_to_the_context(plan, arguments, context):
    result = plan(**arguments)
    sequences = result.capacity.max_num_seqs
    assert 4 < sequences < arguments["max_num_seqs"] and result.capacity.max_model_len == context
    assert f"--max-num-seqs {arguments['max_num_seqs']} is lowered to {sequences}," in result.notes[0]
    assert plan(**arguments | {"max_num_seqs": sequences + 1}).capacity.max_num_seqs == sequences
    assert not plan(**arguments | {"max_num_seqs": sequences}).notes


def test_sequences_never_squeeze_the_context_below_an_agents(plan):
    capacity = plan(tp=1, quantization="int4", max_num_seqs=256).capacity
    assert capacity.max_num_seqs > 16 and 32768 <= capacity.max_model_len < 40000


def test_defaults_suit_a_few_agents_with_long_contexts(plan):
    result = plan()
    assert (result.capacity.max_num_seqs, result.capacity.max_model_len) == (10, 262144)
    assert result.kv_tokens > 290_000


def test_ranks_on_one_card_share_its_memory(plan):
    result = plan(cards=[PlannedCard("cuda:0", 80 * GIB)] * 2)
    assert 71.9 * GIB < sum(rank.total_bytes for rank in result.ranks) <= 72 * GIB


def test_a_fixed_pool_bounds_the_context(plan):
    capacity = plan(kv_cache_tokens=1000).capacity
    assert (capacity.pages, capacity.max_model_len) == (17, 1024)
    result = plan(kv_cache_gb=2)
    assert result.kv_tokens == 2 * GIB // (64 * result.ranks[0].kv_token_bytes) * 64


def test_host_pools_stay_within_their_bound(plan):
    without, result = plan(), plan(host_cache_gb=8)
    assert result.capacity.host_pages and result.capacity.host_snapshots
    assert 7.9 * GIB < result.host_bytes - without.host_bytes <= 8 * GIB
    uncached = plan(host_cache_gb=8, enable_prefix_caching=False).capacity
    assert (uncached.snapshots, uncached.host_pages, uncached.host_snapshots) == (0, 0, 0)


@pytest.mark.parametrize(
    ("arguments", "depths", "copied", "widest"),
    [
        ({}, (0, 1, 3), 15, 16),
        ({"num_speculative_tokens": 0}, (0,), 0, 8),
        ({"num_speculative_tokens": 9}, (9,), 0, 10),
        ({"max_copy_tokens": 7}, (0, 1, 3), 7, 8),
        ({"document": LLAMA}, (0,), 0, 8),
    ],
)
def test_draft_depths_and_decode_shapes(plan, arguments, depths, copied, widest):
    capacity = plan(max_num_seqs=20, max_model_len=8192, **arguments).capacity
    assert (capacity.depths, capacity.max_copy_tokens, capacity.max_query_len) == (depths, copied, widest)
    assert all(map(capacity.shape_for, ([depths[0] + 1] * 20, [depths[-1] + 1], [max(8, copied + 1)] * 4)))
    assert max(shape.sequences for shape in capacity.decode_shapes) == 20


def test_defaults_by_device(plan):
    on_cpu = plan(LLAMA, cards=[PlannedCard("cpu", 512 * GIB)] * 2)
    assert (on_cpu.dtype, on_cpu.capacity.max_chunk_tokens, on_cpu.capacity.max_num_seqs) == ("float32", 512, 16)
    assert sum(rank.kv_bytes for rank in on_cpu.ranks) < 4.1 * GIB
    assert not on_cpu.capacity.needs_snapshots
    on_card = plan(HYBRID, 1, cards=[PlannedCard("cuda:0", 140 * GIB)])
    assert (on_card.dtype, on_card.capacity.max_chunk_tokens) == ("bfloat16", 8192)
    assert plan(LLAMA | {"torch_dtype": "float16"}).dtype == "float16"


def test_planning_and_images_need_no_torch():
    code = "import sys, tandem.placement.memory_plan, tandem.chat.images.decode; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
