"""The word cache gives the tokenizer's own ids, and stands aside where it might not."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from megatron_ext.data.tokenize import words
from tests.data.helpers import seeded

AWKWARD = [
    *"   \n\r\t\xa0\u3000\u2028\x1c\x85\u200b\u0301.'s1字😀",
    "the",
    "'ll",
    "2024",
    "<|im_end|>",
    "<|endoftext|>",
    "<|endof",
    "x" * 60,
]
TEXT = st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), max_size=20).map("".join)


@pytest.mark.parametrize("model", ["smollm", "qwen"])
def test_ids_equal_the_tokenizer_s(request, monkeypatch, model):
    monkeypatch.setattr(words, "WORDS_KEPT", 200)
    tokenizer = request.getfixturevalue(model).tokenizer
    cache = words.WordCache(tokenizer)
    assert cache.applies

    @settings(seeded, max_examples=200)
    @given(st.lists(TEXT, max_size=8))
    def check(texts):
        assert cache.encode(texts) == [tokenizer.encode(text, add_special_tokens=False) for text in texts]

    check()


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False)),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Split(Regex(r"\w+ "), "isolated")),
        lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Metaspace()),
        lambda backend: setattr(backend, "normalizer", normalizers.Strip()),
        lambda backend: backend.add_tokens(["two words"]),
        lambda backend: backend.add_tokens([AddedToken("<end>", rstrip=True)]),
    ],
)
def test_it_stands_aside_when_a_token_could_cross_a_space(change):
    tokenizer = SimpleNamespace(backend_tokenizer=Tokenizer(models.BPE()))
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert words.WordCache(tokenizer).applies
    change(tokenizer.backend_tokenizer)
    assert not words.WordCache(tokenizer).applies
