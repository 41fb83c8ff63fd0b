"""Counts the launches of a decode step without a card. Triton's launches are counted and not run."""

import gc
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.support.lone_rank import admit, lone_rank
from tandem.contracts.request import Sampling
from tandem.contracts.step import Decode, StepPlan
from tandem.kernels import backends
from tandem.kernels.triton.tuning import for_nvidia
from tandem.placement.prepare import prepare
from tandem.worker.autotune import Autotuner
from tests.e2e.test_miniature import slow
from tests.support.models.configs import MOE_35B, MOE_TEXT, describe

triton = pytest.importorskip("triton", reason="Triton is not installed")

from tandem.kernels.triton import backend  # noqa: E402

NARROW = {
    "hidden_size": 128,
    "vocab_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "num_experts": 8,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
"""These sizes keep the test quick. The number of an MoE model's launches does not depend on them."""


class TorchLaunches(TorchDispatchMode):
    """Counts the PyTorch operations that write to memory. Views and allocations launch nothing."""

    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        def storages(values):
            return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if torch.is_tensor(leaf)}

        result = operation(*arguments, **(options or {}))
        makes_a_tensor = bool(storages(result) - storages(arguments)) and "empty" not in str(operation)
        if makes_a_tensor or operation._schema.is_mutable:
            self.launches[str(operation)] += 1
        return result


@slow
def test_one_stream_of_the_35b_takes_at_most_520_launches_a_step(tmp_path, monkeypatch):
    launches, tuning = Counter(), for_nvidia(num_sms=132, generation=9, shared_bytes=232448)
    offer = backends.Backend("triton", backend.ops(tuning), backend.gemms(tuning, False), moes=backend.moes(tuning))
    monkeypatch.setattr(backends, "backend_loaders", lambda *_: {"triton": lambda: [offer]})
    monkeypatch.setattr(Autotuner, "select", lambda *_: 0)  # An NVIDIA card also takes the first candidate.
    monkeypatch.setattr(
        triton.runtime.interpreter.InterpretedFunction, "run", lambda kernel, *_, **__: launches.update([kernel.fn])
    )
    _, settings = describe(
        tmp_path,
        MOE_35B | {"text_config": MOE_TEXT | NARROW},
        devices=("cpu",),
        dtype="bfloat16",
        load_format="dummy",
        quantization="fp8",
        language_model_only=True,
        num_speculative_tokens=0,
        max_num_seqs=1,
        max_model_len=256,
        kv_cache_tokens=256,
    )
    rank = lone_rank(prepare(settings))
    gc.unfreeze()
    with torch.inference_mode():
        admit(rank, slot=0, prompt_length=100, max_len=256, sampling=Sampling(temperature=1.0, top_k=20, top_p=0.95))
        launches.clear()
        with TorchLaunches(launches):
            rank.step(StepPlan(0, depth=0, decodes=[Decode(0, 0)]))
    print(f"{launches.total()} launches")
    assert launches[backend.experts.expert_gemm_kernel.fn] == 2 * MOE_TEXT["num_hidden_layers"]
    assert launches.total() <= 520, launches
