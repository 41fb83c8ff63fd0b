"""The reference sampler draws from the distribution that transformers' warpers leave."""

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tandem.contracts.pools import SAMPLING_COLUMNS
from tandem.kernels import metadata as column
from tandem.kernels.metadata import SamplingRows, SamplingTables, Spans
from tandem.kernels.reference.sampling import sample

VOCAB, DRAWS = 24, 3000
LOGITS = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)) * 1.5


def draw(seeds, positions, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """[seeds, positions]."""
    floats, integers = torch.zeros(seeds, SAMPLING_COLUMNS), torch.zeros(seeds, SAMPLING_COLUMNS, dtype=torch.int64)
    floats[:, [column.TEMPERATURE, column.TOP_P, column.MIN_P]] = torch.tensor([temperature, top_p, min_p])
    slots, length = torch.arange(seeds), torch.full((seeds,), positions)
    integers[:, column.TOP_K], integers[:, column.SEED_LOW] = top_k, slots
    tables = SamplingTables(floats, integers, torch.zeros(seeds, VOCAB, dtype=torch.int32), torch.zeros(seeds, VOCAB))
    spans = Spans.without_drafts(
        slot=slots, start=slots * 0, length=length, offset=slots * positions, max_query_len=positions, is_decode=True
    )
    return sample(LOGITS.expand(1, seeds * positions, VOCAB), tables, SamplingRows(spans)).view(seeds, positions)


def warped(temperature=1.0, top_k=VOCAB, top_p=1.0, min_p=0.0):
    scores = LOGITS[None]
    for warper in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p):
        scores = warper(None, scores)
    return MinPLogitsWarper(min_p)(None, scores)[0].softmax(0)


def assert_drawn_from(shares, tokens):
    """Each count is within four standard deviations, and a token that was cut never comes."""
    counts, expected = tokens.flatten().bincount(minlength=VOCAB), shares * tokens.numel()
    assert not counts[shares == 0].any()
    assert ((counts - expected).abs() <= 4 * (expected * (1 - shares)).sqrt() + 1).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.7},
        {"top_p": 0.01},
        {"min_p": 0.2},
        {"temperature": 2.0, "top_k": 8, "top_p": 0.7},
        {"temperature": 1.5, "top_k": 16, "top_p": 0.9, "min_p": 0.3},
    ],
    ids=str,
)
def test_frequencies_match_the_warped_softmax(settings):
    assert_drawn_from(warped(**settings), draw(30, DRAWS // 30, **settings))


@pytest.mark.parametrize("axis", [0, 1], ids=["seeds", "positions"])
def test_neighbouring_draws_are_independent(axis):
    tokens = (draw(1, DRAWS) if axis else draw(DRAWS, 1)).flatten()
    assert_drawn_from(warped(), tokens)
    assert_drawn_from(warped(), tokens[1:][tokens[:-1] == LOGITS.argmax()])
