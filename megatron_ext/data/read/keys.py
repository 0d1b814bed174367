"""Account for every key of a row: each is read, listed as unread, or refused (docs/data.md).

A key counts as read only when the code that uses its value takes it, so no table of known keys can go stale.
"""

import re
from collections.abc import Collection, Iterable
from contextvars import ContextVar, Token
from functools import lru_cache

from megatron_ext.data.report import InvalidRow
from megatron_ext.util.files import JsonObject
from megatron_ext.util.text import quote

# What APIs and exporters put on any part, call or media item. None of it changes what the model sees.
_DESCRIPTIVE = re.compile(
    "id|uuid|index|status|cache_control|prompt_cache_breakpoint|annotations|citations|logprobs|metadata|_meta|"
    "extra_content|provider_specific_fields|thought_signature"
)
# Some formats put these on a turn. Without them, its answer would be trained on a question that lacks something.
_INPUT = re.compile(
    "(image|img|audio|video)s?(_?(url|path|file)s?)?|(audio|video)_(start|end)|tools|functions|function_calls",
    re.IGNORECASE,
)
# NaN under any other key is a missing value. Under these it is refused, since a missing weight counts as 1.
WEIGHT_KEYS = ("weight", "loss_weight", "sample_weight", "loss_scale")
# These say where a row came from, in OpenHermes and in Nemotron's post-training data.
_PROVENANCE = ("skip_prompt_formatting", "used_in_training")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_TRAINING_WORD = re.compile(
    "(no|un)?(loss(es)?|mask(s|ed|ing)?|weight(s|ed|ing)?|skip(ped)?|train(ed|ing|able)?|ignored?|excluded?|"
    "omit(ted)?|discard(ed)?|learn(able)?|supervised?){1,3}"
)
# A name that ends in one of these holds a date, an identifier or a physical measure, whatever its other words are.
_LAST_WORD_OF_A_FACT = re.compile(
    "date|time|timestamp|at|year|id|uuid|source|[km]?g|grams|lbs?|oz|pounds|tons"
)


def plain_name(name: str) -> str:
    """Normalize a column or key name for comparison: stripped, in lower case, with underscores for spaces."""
    return name.strip().lower().replace(" ", "_")


@lru_cache(1024)
def speaks_of_training(name: str) -> bool:
    """Return whether a key may say how to train, as `loss_mask` and `doNotTrain` do and `weight_kg` does not."""
    words = [word.lower() for word in _WORD.findall(name)]
    return any(map(_TRAINING_WORD.fullmatch, words)) and not _LAST_WORD_OF_A_FACT.fullmatch(words[-1])


class Audit:
    """An audit gathers the keys that were not read, from the rows that are read inside its `with` block.

    It also carries the options that apply at any depth of a row: `--ignore-keys` and `--train-on-prompt`.
    """

    _token: Token["Audit"]

    def __init__(self, ignored: Iterable[str] = (), *, trains_prompts: bool = False) -> None:
        self.trains_prompts = trains_prompts
        self.reads_prompts = False  # rows then need no answer, and their other columns are kept as data
        self.ignored = frozenset(map(plain_name, ignored))
        self.unread: set[str] = set()

    def __enter__(self) -> None:
        self._token = _AUDIT.set(self)

    def __exit__(self, *_: object) -> None:
        _AUDIT.reset(self._token)


_AUDIT = ContextVar("audit", default=Audit())  # noqa: B039


def current_audit() -> Audit:
    return _AUDIT.get()


def _refusal(what: str, name: str, fault: str) -> InvalidRow:
    return InvalidRow(
        f"{what} has the key {quote(name)}, {fault}; if it is only descriptive, give --ignore-keys {name:.60}"
    )


def _is_empty(value: object) -> bool:
    """Return whether a value is one with which tables fill the keys that only other rows have."""
    return value is None or value == "" or value == [] or value == {}


def list_unread(unread: JsonObject, level: str, descriptive: Collection[str] = ()) -> None:
    """Record the unread keys of a row, turn or tool for the report, and refuse any that may control training."""
    audit = _AUDIT.get()
    if level == "row" and audit.reads_prompts:
        return
    for name, value in unread.items():
        if _is_empty(value):
            continue
        if level == "turn" and _INPUT.fullmatch(name) and plain_name(name) not in audit.ignored:
            raise _refusal(
                "a turn", name, "which is not read there (a row's column or a part of the content is)"
            )
        if speaks_of_training(name) and plain_name(name) not in (*audit.ignored, *descriptive, *_PROVENANCE):
            raise _refusal(f"a {level}", name, "which may say how to train and is not read")
        audit.unread.add(name if level == "row" else f"{level}.{name}")


class Keys:
    """A key tracker wraps one object inside a row. Take what you use, and then call `close` or `list_rest`."""

    __slots__ = ("_ignored", "rest")

    def __init__(self, item: JsonObject) -> None:
        self.rest = dict(item)  # what has not been taken
        self._ignored: JsonObject = {}
        ignored = _AUDIT.get().ignored
        if ignored:
            self._ignored = {name: self.rest.pop(name) for name in item if plain_name(name) in ignored}

    def take(self, *names: str) -> object:
        """Mark as read and return the first non-null value under `names`. A key with a different value stays unread."""
        rest = self.rest
        found = None
        for name in names:
            if name in rest and (found is None or rest[name] == found):
                found = rest.pop(name)
        return found

    def take_each(self, names: frozenset[str]) -> JsonObject:
        if names.isdisjoint(self.rest):
            return {}
        return {name: self.rest.pop(name) for name in list(self.rest) if name in names}

    def take_repeated(self, inner: JsonObject) -> None:
        """Mark as read the keys that have the same value in `inner`, a nested object that was already read."""
        self.take_each(frozenset(name for name, value in inner.items() if self.rest.get(name) == value))

    def close(self, what: str, descriptive: Collection[str] = ()) -> None:
        """Refuse any unread key of a content part, tool call or media item, unless it is empty or known metadata."""
        for name, value in self.rest.items():
            if not (_DESCRIPTIVE.fullmatch(name) or name in descriptive or _is_empty(value)):
                raise _refusal(what, name, "which is not read")
        list_unread(self._ignored, "part")

    def list_rest(self, level: str) -> None:
        """Record the unread keys of an object that may carry metadata, such as a turn, for the data report."""
        if self.rest or self._ignored:
            list_unread(self.rest | self._ignored, level)
