import json
import random

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from tandem.chat import scanning
from tandem.chat import tokenizer as tokenizer_module
from tandem.chat.lru import BoundedCache
from tandem.chat.tokenizer import Tokenizer, TooManyTokens
from tests.support.models.tokenizer import CONTROL_TOKENS, TAGS, make_tokenizer


def sentencepiece_like():
    names = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    model = models.BPE({name: index for index, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<s>", AddedToken("[INST]", lstrip=True), AddedToken("<|im_end|>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("bab", normalized=False)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(names))])
    return tokenizer


@pytest.fixture(scope="module", params=[make_tokenizer, sentencepiece_like])
def pair(request):
    reference = request.param()
    return reference, Tokenizer(json.loads(reference.to_str()))


FRAGMENTS = [*CONTROL_TOKENS, *TAGS, "<s>", "[INST]", "<|im", "a", "bab", " ", "\n", "\n\n", "日", "\u2e00a", "\u2e02"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)


@settings(max_examples=100)
@given(text=texts, special=st.booleans())
def test_segments_give_the_same_tokens_as_the_whole_text(pair, text, special):
    reference, tokenizer = pair
    assert tokenizer.encode(text, add_special_tokens=special) == reference.encode(text, add_special_tokens=special).ids


@settings(max_examples=100)
@given(parts=st.lists(texts, max_size=3))
def test_shielded_text_holds_no_control_token_and_loses_nothing(pair, parts):
    _, tokenizer = pair
    tokens, _ = tokenizer.encode_rendered("a" + "".join(map(tokenizer.escaper.escape, parts)), (), None)
    assert not set(tokens) & set(tokenizer.control_ids.values())
    assert tokenizer.decode(tokens) == "a" + "".join(parts)


@pytest.mark.parametrize("seed", range(4))
def test_a_long_text_is_cut_only_where_no_token_changes(pair, seed, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_SLICE_CHARACTERS", 300)
    monkeypatch.setattr(scanning, "_WINDOW", 100)
    reference, tokenizer = pair
    words = ["the", "a", "bab", "it's", "e\u0301", " ", " ", "  ", "\n", ".", ", ", "日本。", "12", "😀", "/", "a" * 40]
    generator = random.Random(seed)
    text = "".join(generator.choices(words + ["<|im_end|>"] * (seed % 2), k=4000))
    assert len(list(tokenizer._pieces(text))) > 10
    assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False).ids


def test_ids_past_the_vocabulary_decode_to_nothing(pair):
    reference, tokenizer = pair
    assert tokenizer.decode(range(reference.get_vocab_size(), reference.get_vocab_size() + 5)) == ""


def test_a_hopeless_text_is_given_up_early(pair):
    with pytest.raises(TooManyTokens) as refusal:
        pair[1].encode("b " * 5_000_000, limit=1000)
    assert 1000 < refusal.value.count < 100_000


def test_the_cache_forgets_the_least_recently_used():
    cache = BoundedCache(10)
    cache.put("a", 1, 4)
    cache.put("b", 2, 4)
    cache.get("a")
    cache.put("c", 3, 4)
    cache.put("huge", 4, 11)
    assert ([cache.get(key) for key in ("a", "b", "c", "huge")], cache.size) == ([1, None, 3, None], 8)
