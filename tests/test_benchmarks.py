"""The arithmetic and the random weights behind the benchmarks' figures."""

import json
import runpy

import gguf
import numpy as np
import pytest
import torch

from benchmarks.parts.agents import Conversations
from benchmarks.support import client
from benchmarks.support.client import Stream
from benchmarks.support.table import Row, compared, rate_row
from benchmarks.support.vllm_weights import randomize
from tandem.loader.quantize import quantize
from tests.support.models.configs import HYBRID
from tests.support.planting import PROJECT


@pytest.fixture(scope="module")
def gguf_script():
    return runpy.run_path(str(PROJECT / "scripts/write_random_gguf.py"))


def test_a_ratio_is_above_one_for_the_better_figure_whatever_the_unit():
    ours = [rate_row("rate", 110), Row("step", 10.3, "ms"), Row("wait", 1.01, "s"), Row("missed", 0, "%")]
    theirs = [Row("missed", 5, "%"), Row("wait", 1, "s"), Row("step", 10, "ms"), rate_row("rate", 100)]
    assert [cells[3] for cells in compared(ours, theirs)] == ["1.100", "0.971, over 2% worse", "0.990", ""]


def test_only_earlier_turns_count_as_history_that_was_computed_again():
    def turn(prompt_tokens, cached_tokens):
        return Stream(prompt_tokens=prompt_tokens, cached_tokens=cached_tokens, tokens=[7] * 11)

    hitting, missing = [turn(90, 0), turn(150, 100)], [turn(290, 0), turn(350, 200)]
    assert Conversations([hitting], 1.0).recomputed_share == 0
    assert Conversations([hitting, missing], 1.0).recomputed_share == 100 / 400


def test_streams_that_ran_one_after_another_have_no_joint_rate():
    first, overlapping, later = (Stream(arrivals=[(start + n, 1 + n) for n in range(10)]) for start in (0, 5, 20))
    assert client.joint_rate([first, overlapping]) == 2
    with pytest.raises(RuntimeError, match="never all decoded"):
        client.joint_rate([first, later])


def test_vllms_random_fp8_weights_have_the_codes_and_scales_of_tandems():
    torch.manual_seed(0)
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(torch.empty(512, 1024, dtype=torch.float8_e4m3fn), requires_grad=False)
    layer.weight_scale_inv = torch.nn.Parameter(torch.empty(4, 8))
    randomize(layer)
    ours = quantize(torch.randn(512, 1024) / 1024**0.5, "fp8")
    codes = ours.data.view(torch.float8_e4m3fn).float()
    assert layer.weight.float().std().item() == pytest.approx(codes.std().item(), rel=0.05)
    assert layer.weight_scale_inv.mean().item() == pytest.approx(ours.scales.mean().item(), rel=0.05)


def test_random_gguf_blocks_of_every_type_keep_the_variance_of_a_gemms_inputs(gguf_script):
    for kind in gguf_script["SHARES"]:
        blocks = gguf_script["random_matrix"]((256, 1024), kind, np.random.default_rng(0))
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]) * 1024**0.5
        assert values.std() == pytest.approx(1, abs=0.1) and abs(values.mean()) < 0.1, kind


def test_the_27bs_random_gguf_has_the_size_of_the_published_file(gguf_script, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(HYBRID), encoding="utf-8")
    shapes = gguf_script["tensor_shapes"](tmp_path)
    types = gguf_script["choose_types"](shapes)
    size = sum(np.prod(gguf_script["byte_shape"](shapes[name], kind), dtype=np.int64) for name, kind in types.items())
    assert len(shapes) == 866 and size == pytest.approx(17.56e9, rel=0.01)
