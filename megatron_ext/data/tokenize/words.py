"""Tokenizes each distinct word once, for the tokenizers where that provably changes no id."""

import json
import re
from itertools import chain
from typing import Any

from megatron_ext.data.report import InvalidRow
from megatron_ext.data.tokenize.tokenizer import Tokenizer

MOST_AT_ONCE = 4_000_000  # characters; the tokenizer takes well over 100 bytes of memory for each
WORDS_KEPT = 100_000
_WORDS_AT_ONCE = 256
_LONGEST_KEPT = 48  # characters; text without spaces makes long "words" that never recur
_WORD_EDGE = re.compile(r" (?<=\S )")  # a space that follows something other than white space

# Qwen's and Llama 3's patterns. Like GPT-2's, they never look back, and no match runs on over a word edge.
_LOCAL_PATTERNS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
]


def check_tokenizable(piece: str) -> None:
    if len(piece) > MOST_AT_ONCE:
        raise InvalidRow(
            f"the row needs {len(piece):,} characters tokenized in one piece, and the limit is {MOST_AT_ONCE:,}; "
            "split it"
        )


def _steps(component: Any) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return state.get("pretokenizers", state.get("normalizers", [state]))


def _splits_at_word_edges(backend: Any) -> bool:
    splits = False
    for step in _steps(backend.pre_tokenizer):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            splits |= step["use_regex"]
        elif step["type"] == "Split" and step["pattern"].get("Regex") in _LOCAL_PATTERNS:
            if step["behavior"] != "Isolated":
                return False
            splits = True
        elif step["type"] != "Digits":
            return False
    added = backend.get_added_tokens_decoder().values()
    return (
        splits
        and all(step["type"] == "NFC" for step in _steps(backend.normalizer))
        and not any(
            token.lstrip or token.rstrip or token.single_word or " " in token.content for token in added
        )
        and not getattr(backend.model, "dropout", None)
    )


class WordCache:
    """The tokenizer spends most of its time splitting text, and its own cache comes only after that."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend_tokenizer
        self.applies = _splits_at_word_edges(self._backend)
        added = sorted(self._backend.get_added_tokens_decoder().items())
        self._dividers = [(number, token.content) for number, token in added if not token.normalized][:8]
        self._known: dict[str, list[int]] = {}  # the ids of a space and this word

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return [found.ids for found in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _tokenize_together(self, pieces: list[str]) -> list[list[int]]:
        """As one text, parted by an added token that none holds: a tokenizer call costs more than a word."""
        text = "".join(pieces)
        for divider, spelling in self._dividers:
            if spelling in text:
                continue
            (ids,) = self._tokenize([spelling.join([*pieces, ""])])
            if ids.count(divider) == len(pieces):
                start = -1
                return [ids[start + 1 : (start := ids.index(divider, start + 1))] for _ in pieces]
        return self._tokenize(pieces)

    def check_size(self, text: str) -> None:
        if len(text) > MOST_AT_ONCE:
            check_tokenizable(max(_WORD_EDGE.split(text), key=len) if self.applies else text)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text's ids, with no special tokens added."""
        if not self.applies:
            return self._tokenize(texts)
        known = self._known
        split = list(map(_WORD_EDGE.split, texts))
        firsts = [words.pop(0) for words in split]
        distinct = list(set(firsts))
        first_ids = dict(zip(distinct, self._tokenize(distinct), strict=True))
        new = list(set(chain.from_iterable(split)).difference(known))
        for start in range(0, len(new), _WORDS_AT_ONCE):
            some = new[start : start + _WORDS_AT_ONCE]
            known.update(zip(some, self._tokenize_together([" " + word for word in some]), strict=True))
        ids = [
            [*first_ids[first], *chain.from_iterable(map(known.__getitem__, words))]
            for first, words in zip(firsts, split, strict=True)
        ]
        for word in new:
            if len(word) > _LONGEST_KEPT:
                del known[word]
        if len(known) > WORDS_KEPT:
            known.clear()
        return ids
