"""One rank in this process, driven by hand-made plans and held to transformers in float32."""

import itertools
from collections import Counter

import pytest
import torch

from tandem.checkpoint.quant_format import quantized_format
from tandem.contracts.request import Sampling
from tandem.contracts.step import CacheCopy, Chunk, CopyKind, Decode, StepPlan
from tandem.kernels.gemm import FUSED_HEAD
from tandem.kernels.ops import PREFILL_ATTENTION
from tandem.worker.kernel_selection import KernelSelector
from tandem.worker.spec import draft_head
from tests.support.gemms import FUSED_FORMS, fused_gemm
from tests.support.models.checkpoints import TOKEN_SIDE, mtp_oracle, oracle_logits, write_checkpoint
from tests.support.rig import DEPTH, EXACT, GREEDY, SLOTS, VOCAB, Rig, Run
from tests.support.served import ids

SAMPLED = Sampling(seed=-7, temperature=0.9, top_k=50, top_p=0.95, logprobs=VOCAB)
PATTERNS = list(itertools.product((True, False), repeat=DEPTH))
"""Which of a step's drafts are right."""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Rig(write_checkpoint(tmp_path_factory.mktemp("model"), vision=True))


@pytest.fixture
def rig(built):
    built.fill_pools_with_nan()
    return built


def expected_drafts(rig, tokens, draft_vocab=range(VOCAB)):
    text, mtp, draft_vocab = rig.model.model.language_model, mtp_oracle(rig.folder), list(draft_vocab)
    hidden, num_verified = text(input_ids=torch.tensor([tokens[:-1]])).last_hidden_state[0], list(tokens)
    for _ in range(DEPTH):
        hidden = torch.cat((hidden, mtp(text.embed_tokens(torch.tensor(num_verified[1:])), hidden)[-1:]))
        num_verified.append(draft_vocab[rig.model.lm_head(hidden[-1])[draft_vocab].argmax()])
    return num_verified[-DEPTH:]


@pytest.mark.parametrize(
    "shape",
    [{}, {"tied": True}, {"kv_heads": 1}, {"mtp": False}, {"family": "qwen3"}, {"family": "llama"}],
    ids=["untied", "tied", "one KV head", "no MTP head", "Qwen3", "Llama"],
)
def test_logits_match_transformers_over_awkward_chunks_and_pools_full_of_nan(tmp_path, shape):
    rig, lengths = Rig(write_checkpoint(tmp_path, **shape)), (1, 2, 63, 64, 65, 69)
    rig.fill_pools_with_nan()
    runs = [Run(rig, ids(sum(lengths) + 1, seed=slot), slot=slot) for slot in range(SLOTS)]
    for pair in zip(lengths, reversed(lengths), strict=True):
        outputs = rig.step(chunks=[run.next_chunk(length) for run, length in zip(runs, pair, strict=True)])
        for run, output in zip(runs, outputs, strict=True):
            run.rows += output.logprobs
    for run in runs:
        run.generate(6).assert_matches_transformers()
    rig.fill_pools_with_nan()
    Run(rig, ids(1)).generate(6).assert_matches_transformers()


@pytest.mark.parametrize("layers", [3, 4], ids=["DeltaNet last", "attention last"])
def test_a_prompt_whose_hidden_states_are_not_read_is_remembered_whole_and_checked(tmp_path, layers):
    rig = Rig(write_checkpoint(tmp_path, layers=layers, mtp=False))
    rig.fill_pools_with_nan()
    run = Run(rig, ids(71))
    rig.step(chunks=[Chunk(0, 0, run.tokens[:30])])
    rig.step(chunks=[Chunk(0, 30, run.tokens[30:70])])
    run.position = 70
    found = run.generate(4).logprobs
    torch.testing.assert_close(found, oracle_logits(rig.model, run.tokens[:-1]).log_softmax(-1)[70:], **EXACT)

    rig.fill_pools_with_nan()
    with torch.inference_mode():
        result = rig.rank.step(StepPlan(0, chunks=[Chunk(0, 30, run.tokens[30:70])]))()
    assert not result.outputs[0].finite


@pytest.mark.parametrize(("head", "unused"), [(FUSED_HEAD, set()), (32, {"after_gated_norm"})])
def test_gemms_that_take_over_the_norm_before_them_give_the_same_logits(tmp_path, monkeypatch, head, unused):
    used = set()

    def select_gemm(self, dtype, matrix, rows, mutable=False):
        return fused_gemm(matrix, torch.float32, used)

    monkeypatch.setattr(KernelSelector, "select_gemm", select_gemm)
    rig = Rig(write_checkpoint(tmp_path, linear_value_head_dim=head))
    Run(rig, ids(70)).prefill().generate(4).assert_matches_transformers()
    assert used == FUSED_FORMS - unused


def test_two_images_cut_by_chunks_match_transformers_and_so_does_the_text_after_them(rig):
    config, generator = rig.model.config, torch.Generator().manual_seed(0)
    prompt, places, images = ids(5), [], []
    for rows, columns in [(3, 5), (4, 2)]:
        places.append((len(prompt) + 1, rows, columns))
        prompt += [config.vision_start_token_id, *[config.image_token_id] * (rows * columns)]
        prompt += [config.vision_end_token_id, *ids(4, seed=rows)]
        size = (rows * TOKEN_SIDE, columns * TOKEN_SIDE, 3)
        images.append(torch.randint(256, size, dtype=torch.uint8, generator=generator))
    first, second = (image.numpy().tobytes() for image in images)

    run = Run(rig, prompt, images=places)
    run.prefill(9, {0: first}).prefill(4).prefill(17, {1: second})  # The third ends one image and starts the other.
    run.prefill(len(prompt) - 1 - run.position).generate(8).assert_matches_transformers(images)


def test_the_mtp_head_drafts_as_transformers_modules_do_after_any_number_of_accepted_drafts(rig):
    answer = Run(rig, ids(60), slot=1).prefill().generate_without_drafts(24).output
    run = Run(rig, ids(60)).prefill(1).prefill(37).prefill(21)
    for pattern in [(), *PATTERNS]:
        run.force(pattern, answer)
        assert run.drafts == expected_drafts(rig, run.tokens)


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_every_pattern_of_right_and_wrong_drafts_after_every_other_changes_nothing(rig, sampling):
    plain = Run(rig, ids(20), sampling, slot=1).prefill().generate_without_drafts(245)
    run = Run(rig, ids(20), sampling).prefill()
    for pattern in itertools.chain.from_iterable(itertools.product(PATTERNS, repeat=2)):
        run.force(pattern, plain.output)
    torch.testing.assert_close(run.logprobs, plain.logprobs[: len(run.rows)], **EXACT)
    run.assert_matches_transformers()


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2.0}, {"frequency_penalty": 1.5}, {"repetition_penalty": 1.6}], ids=str
)
def test_penalties_and_bias_count_accepted_drafts_and_forget_rejected_ones(rig, penalty):
    # Neighbours are favoured, so that a wrong draft is a token that is soon wanted.
    sampling = Sampling(logit_bias=tuple((token, 6.0) for token in range(100, 112)), **penalty)
    prompt = [*ids(10), 101, 105]
    answer = []
    for _ in range(36):
        scores, uses = oracle_logits(rig.model, prompt + answer)[-1], Counter(answer)
        scores[100:112] += 6.0
        for token in {*prompt, *answer}:
            scores[token] *= sampling.repetition_penalty ** (-1 if scores[token] > 0 else 1)
            scores[token] -= sampling.frequency_penalty * uses[token] + sampling.presence_penalty * (token in uses)
        answer.append(int(scores.argmax()))
    assert Run(rig, prompt, Sampling(logit_bias=sampling.logit_bias)).prefill().generate(32).output[:32] != answer[:32]

    for patterns in (PATTERNS * 2, PATTERNS[:1] * 8):
        run = Run(rig, prompt, sampling).prefill()
        for pattern in patterns:
            run.force(pattern, answer)

    continued = Run(rig, prompt + answer[:20], sampling, continued_tokens=20)
    assert continued.prefill().generate(12).output[:12] == answer[20:32]


@pytest.mark.parametrize("min_tokens", range(DEPTH + 3))
def test_a_stop_token_comes_as_soon_as_min_tokens_allows_at_any_draft_position(rig, min_tokens):
    stop, filler = 7, 8
    sampling = Sampling(logit_bias=((stop, 100.0), (filler, 50.0)), stop_token_ids=(stop,), min_tokens=min_tokens)
    for guess in (filler, stop):
        run = Run(rig, ids(9), sampling).prefill()
        while stop not in run.output and len(run.output) <= min_tokens:
            run.verify([guess] * DEPTH)
        assert run.output == [filler] * min_tokens + [stop]
        assert rig.step(decodes=[Decode(run.slot, DEPTH)])[0].tokens == []


@pytest.mark.parametrize("accepted", range(DEPTH + 1))
def test_a_snapshot_saved_after_drafts_holds_just_the_accepted_ones(rig, accepted):
    answer = Run(rig, ids(58), slot=1).prefill().generate_without_drafts(12).output
    rig.fill_pools_with_nan()
    saved = Run(rig, ids(58)).prefill()
    saved.force(PATTERNS[0], answer)
    saved.force([index < accepted for index in range(DEPTH)], answer)
    rig.step(cache_copies=[CacheCopy(CopyKind.SAVE, saved.slot, 0, saved.position)])

    restored = Run(rig, saved.tokens, slot=1)
    copies = [CacheCopy(CopyKind.COPY_PAGE, *pair) for pair in zip(saved.pages, restored.pages, strict=True)]
    rig.step(cache_copies=[*copies, CacheCopy(CopyKind.RESTORE, 0, restored.slot, saved.position)])
    restored.position, restored.rows = saved.position, list(saved.rows)
    for run in (saved, restored):
        run.generate_without_drafts(5).assert_matches_transformers()
    assert (restored.tokens, restored.drafts) == (saved.tokens, expected_drafts(rig, saved.tokens))
    assert torch.equal(restored.logprobs, saved.logprobs)


@pytest.mark.parametrize("position", [2, 19, 20, 21, 22])
def test_a_snapshot_keeps_the_convolutions_history_wherever_its_ring_wraps(rig, position):
    assert rig.rank.state.gdn_states[0].input_ring.shape[1] == 19
    saved = Run(rig, ids(position + 1)).prefill()
    restored = Run(rig, saved.tokens, slot=1)
    rig.step(
        cache_copies=[
            CacheCopy(CopyKind.SAVE, saved.slot, 0, position),
            CacheCopy(CopyKind.COPY_PAGE, saved.pages[0], restored.pages[0]),
            CacheCopy(CopyKind.RESTORE, 0, restored.slot, position),
        ]
    )
    restored.position, restored.rows = position, saved.rows
    restored.generate_without_drafts(4).assert_matches_transformers()


def test_only_short_prefills_split_their_attention(rig, monkeypatch):
    ops, calls = rig.rank.model.context.ops, set()
    for name in PREFILL_ATTENTION:
        attend = getattr(ops, name)
        monkeypatch.setitem(vars(ops), name, lambda q, *rest, n=name, f=attend: calls.add((n, len(q))) or f(q, *rest))
    Run(rig, ids(301)).prefill(257).prefill(43).generate(3).assert_matches_transformers()
    assert calls == {("prefill_attention", 257), ("split_prefill_attention", 43)}


def test_replacing_shortlist_rows_changes_the_drafts_and_no_output(built):
    rig = Rig(built.folder)
    before = Run(rig, ids(30)).prefill().generate(12)
    draft_vocab = sorted(set(before.output[:4]))
    rig.step(draft_vocab=list(enumerate(itertools.islice(itertools.cycle(draft_vocab), VOCAB))))
    after = Run(rig, ids(30)).prefill().generate(12)
    assert after.output[:12] == before.output[:12]
    after.assert_matches_transformers()
    assert after.drafts == expected_drafts(rig, after.tokens, draft_vocab) != expected_drafts(rig, after.tokens)


@pytest.mark.parametrize(("limit", "held"), [(2**30, "dense"), (0, "int4")])
def test_a_small_draft_head_is_not_packed_where_that_has_no_fast_gemm(tmp_path, monkeypatch, limit, held):
    monkeypatch.setattr(draft_head, "draft_head_format", lambda *shape, on_cpu: quantized_format("int4", *shape))
    monkeypatch.setattr(draft_head, "_MAX_DENSE_BYTES", limit)
    rig = Rig(write_checkpoint(tmp_path, vision=True))
    run = Run(rig, ids(40)).prefill().generate(6)
    run.assert_matches_transformers()
    assert rig.rank.drafter.head.matrix.format == held
    assert held != "dense" or run.drafts == expected_drafts(rig, run.tokens)
