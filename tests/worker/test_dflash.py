"""The DFlash2 drafter held to an uncached oracle, whose residual passes float16's range."""

import pytest
import torch

from tandem.contracts.request import Sampling
from tandem.contracts.step import CacheCopy, CopyKind
from tandem.kernels import gemm
from tandem.kernels.gemm import Gemm
from tandem.model.dflash import DFlashModel
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.dflash import write_dflash
from tests.support.models.dflash_oracle import DFlashOracle
from tests.support.rig import VOCAB, Rig, Run
from tests.support.served import ids

SHAPES = {
    "usual": {},
    "other sizes": {"block_size": 5, "conv_kernel_size": 3, "sliding_window": 70, "selector_top_k": 5},
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=SHAPES)
def built(request, target, tmp_path_factory):
    folder = write_dflash(tmp_path_factory.mktemp("draft"), target, **SHAPES[request.param])
    rig = Rig(target, depth=SHAPES[request.param].get("block_size", 8) - 1, draft_model=str(folder))
    return rig, DFlashOracle(folder, rig.model)


@pytest.fixture
def hidden_states(monkeypatch):
    seen, forward = [], DFlashModel.__call__
    monkeypatch.setattr(DFlashModel, "__call__", lambda *given: seen.append(forward(*given)) or seen[-1])
    return seen


@pytest.mark.parametrize("chunks", [(), (9,), (150, 1, 40)], ids=["one token", "inside the window", "beyond it"])
def test_hidden_states_and_drafts_match_after_any_number_of_accepted_drafts(built, hidden_states, chunks):
    rig, oracle = built
    rig.fill_pools_with_nan()
    runs = [Run(rig, ids(sum(chunks) + 1), slot=slot) for slot in range(2)]
    for run in runs:
        for length in chunks:
            run.prefill(length)
    run, answer = runs[0], runs[1].generate_without_drafts(45).output
    for accepted in range(rig.depth + 1):
        run.force([index < accepted for index in range(rig.depth)], answer)
        hidden, drafts = oracle(run.tokens)
        torch.testing.assert_close(hidden_states[-1], hidden, atol=2e-3, rtol=0)
        assert run.drafts == drafts
    assert oracle.largest_residual > torch.finfo(torch.float16).max


def test_it_drafts_after_a_restored_snapshot_as_it_does_cold(built):
    rig, oracle = built
    rig.fill_pools_with_nan()
    saved = Run(rig, ids(130)).prefill(100)
    rig.step(cache_copies=[CacheCopy(CopyKind.SAVE, saved.slot, 0, saved.position)])
    restored = Run(rig, saved.tokens, slot=1)
    copies = [CacheCopy(CopyKind.COPY_PAGE, *pair) for pair in zip(saved.pages, restored.pages, strict=True)]
    rig.step(cache_copies=[*copies, CacheCopy(CopyKind.RESTORE, 0, restored.slot, saved.position)])
    restored.position = saved.position
    restored.prefill(29).verify()
    assert restored.drafts == oracle(restored.tokens)[1]


@pytest.mark.parametrize(("tp", "sizes"), [(2, {}), (2, {"num_attention_heads": 1, "num_key_value_heads": 1}), (4, {})])
def test_tensor_parallel_ranks_draft_what_one_rank_would(target, tmp_path, tp, sizes):
    folder = write_dflash(tmp_path, target, **sizes)
    rig = Rig(target, depth=7, draft_model=str(folder), tensor_parallel_size=tp)
    assert all(runner.shard.draft.is_split == (not sizes) for runner in rig.rank.runners)
    run, oracle = Run(rig, ids(41)).prefill(), DFlashOracle(folder, rig.model)
    for _ in range(3):
        run.verify(run.drafts)
        assert run.drafts == oracle(run.tokens)[1]


def test_the_low_bit_heads_of_two_ranks_find_nearly_the_exact_candidates(target, tmp_path, monkeypatch):
    # The CPU has no fast INT4 GEMM, so the head itself would otherwise serve.
    monkeypatch.setattr(gemm, "Gemm", lambda run, dequantizes=False: Gemm(run))
    flags = {"draft_model": str(write_dflash(tmp_path, target)), "tensor_parallel_size": 2, "screen_head": True}
    rig, hidden = Rig(target, depth=7, **flags), torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    assert rig.rank.drafter._head._low_bit
    found, _ = rig.rank._on_all(lambda runner: runner.drafter._head.candidates(hidden), rig.rank.runners)
    exact = rig.model.lm_head(hidden).detach()
    assert 0 < (found.logits - exact.gather(1, found.tokens)).abs().max() < 0.5 * exact.std()
    assert (found.tokens[:, :, None] == exact.topk(4).indices[:, None]).any(1).all()


def test_a_seed_gives_the_same_text_with_no_drafts_mtp_or_dflash(built, target):
    sampling = Sampling(seed=5, temperature=1.0, top_k=20, logprobs=VOCAB)
    rigs = [Rig(target, depth=0), Rig(target), built[0]]
    assert len({tuple(Run(rig, ids(40), sampling).prefill().generate(40).output[:40]) for rig in rigs}) == 1


def test_the_oracle_agrees_with_the_authors_package(built):
    authors = pytest.importorskip("dflash.model", reason="pip install --no-deps dflash==0.1.0")
    from transformers import Qwen3Config

    rig, oracle = built
    model = authors.DFlash2DraftModel(Qwen3Config(**oracle.config, attn_implementation="eager")).float().eval()
    model.load_state_dict({name + ".weight" * name.endswith("codebook"): x for name, x in oracle.weights.items()})
    tokens = ids(150)
    (taps, block), (hidden, drafts) = oracle.inputs(tokens), oracle(tokens)
    with torch.no_grad():
        positions = torch.arange(len(taps) + len(block))[None]
        theirs = model(position_ids=positions, noise_embedding=block[None], target_hidden=taps[None])
        proposed = model.propose(theirs[:, 1:], torch.tensor(tokens[-1:]), rig.model.lm_head, 0.0)
    torch.testing.assert_close(theirs[0], hidden, atol=2e-3, rtol=0)
    assert proposed[0].flatten().tolist() == drafts
