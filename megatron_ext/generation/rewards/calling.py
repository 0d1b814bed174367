"""Load users' reward functions and call them as TRL's GRPOTrainer does. This runs in a worker's process."""

import asyncio
import copy
import inspect
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from megatron_ext.util.errors import RunError
from megatron_ext.util.text import quote
from megatron_ext.util.user_code import UserCode

LOGGERS = ("log_extra", "log_metric")
_RETURN = "return a list with a number or None for each completion"


@dataclass(frozen=True)
class TrainerState:
    """A trainer state tells a reward function how far training has come.

    Other attributes have the defaults of Transformers' class of this name, which is imported only if one is read.
    """

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        from transformers import TrainerState as Stock

        return getattr(Stock(), name)


class Signature(NamedTuple):
    """A signature says how a user's function is called."""

    required: tuple[str, ...]  # the keywords without a default
    accepted: tuple[str, ...] | None  # None if it takes any keyword
    bound: tuple[str, ...]  # the keywords that a partial sets
    is_async: bool


@dataclass
class Returned:
    """`Returned` holds what one call of a reward gave."""

    values: list[float | None]
    extra: dict[str, list[object]] = field(default_factory=dict)  # each column has a value for each answer
    metrics: dict[str, list[float]] = field(default_factory=dict)
    nonsense: tuple[int, str] | None = None  # the place of the first value that is no reward, and that value


class _Loaded(NamedTuple):
    code: UserCode
    function: Callable[..., Any]
    signature: Signature


_loaded: dict[str, _Loaded] = {}  # by the reward's name


@cache
def _runner() -> asyncio.Runner:
    """Return the one event loop of all calls, since a client or a semaphore belongs to the loop that first used it."""
    return asyncio.Runner()


def load(name: str, code: UserCode) -> Signature:
    function: Any = code.load()
    if not callable(function) or inspect.isclass(function):
        raise code.refusal(function, f"{code.name} is not a function; name one, or an object that is called")
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError) as error:
        raise code.refusal(function, f"{error}; wrap it in a function of completions and **kwargs") from None
    for parameter in parameters:
        if parameter.kind == parameter.POSITIONAL_ONLY and parameter.default is parameter.empty:
            raise code.refusal(function, f"a reward is called by keyword, which {parameter.name} forbids")
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
    inner = function.func if isinstance(function, partial) else function
    signature = Signature(
        required=tuple(each.name for each in named if each.default is each.empty),
        accepted=None if takes_all else tuple(each.name for each in named),
        bound=tuple(function.keywords) if isinstance(function, partial) else (),
        is_async=any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__))),
    )
    _loaded[name] = _Loaded(code, function, signature)
    return signature


def _as_reward(value: Any) -> float | None:
    """Return a number of any library as a float. Raise `ValueError` for anything else but None."""
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, OverflowError, RuntimeError):  # the last is torch's, for a tensor of several numbers
        number = math.nan
    if not math.isfinite(number):
        raise ValueError
    return number


def _as_json(values: list[object]) -> list[object]:
    def plain(value: Any) -> object:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(values, default=plain, skipkeys=True), parse_constant=lambda _: None)


class _Call:
    """A call runs one function on one batch, and keeps what the function logs."""

    def __init__(self, name: str, keywords: Mapping[str, Any]) -> None:
        self._code, self._function, signature = _loaded[name]
        self._count = len(keywords["completions"])
        self._returned = Returned([])
        given = {**keywords, "log_extra": self._log_extra, "log_metric": self._log_metric}
        if signature.accepted is not None:
            given = {key: value for key, value in given.items() if key in signature.accepted}
        self._keywords = given

    def _log_extra(self, column: str, values: Iterable[object]) -> None:
        self._returned.extra.setdefault(str(column), []).extend(_as_json(list(values)))

    def _log_metric(self, name: str, value: float) -> None:
        if math.isfinite(float(value)):
            self._returned.metrics.setdefault(str(name), []).append(float(value))

    def _checked(self, output: Any) -> Returned:
        returned = self._returned
        is_scalar = getattr(output, "ndim", None) == 0
        if is_scalar or isinstance(output, str | bytes | Mapping | set) or not isinstance(output, Iterable):
            raise RunError(f"it returned {quote(output)}; {_RETURN}")
        with self._code.blamed(RunError):  # a generator runs only now
            values = list(output)
        if len(values) != self._count:
            raise RunError(f"it returned {len(values)} value(s) for {self._count} completion(s); {_RETURN}")
        for column, logged in returned.extra.items():
            if len(logged) != self._count:
                raise RunError(
                    f"it gave log_extra {len(logged)} value(s) of {quote(column)} for {self._count} completion(s); "
                    "give one for each"
                )
        for place, value in enumerate(values):
            try:
                returned.values.append(_as_reward(value))
            except ValueError:
                returned.nonsense = place, quote(value)
                break
        return returned

    def run(self) -> Returned:
        with self._code.blamed(RunError):
            output = self._function(**self._keywords)
        if inspect.isawaitable(output):  # a lambda or a decorator can hide an async function
            return _runner().run(self._awaited(output))
        return self._checked(output)

    async def _awaited(self, coming: Any) -> Returned:
        with self._code.blamed(RunError):
            output = await coming
        return self._checked(output)

    async def run_async(self) -> Returned:
        with self._code.blamed(RunError):
            coming = self._function(**self._keywords)
        return await self._awaited(coming)


def call(names: list[str], keywords: Mapping[str, Any]) -> list[Returned]:
    """Call one function, or several async ones at the same time. Each may change its arguments as it likes."""
    if len(names) == 1:
        return [_Call(names[0], keywords).run()]

    async def all_at_once() -> list[Returned]:
        return await asyncio.gather(*(_Call(name, copy.deepcopy(keywords)).run_async() for name in names))

    return _runner().run(all_at_once())
