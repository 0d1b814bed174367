"""Check and call a user's callbacks. They run on rank 0 alone, so they cannot put the ranks out of step."""

import inspect
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron_ext.parallel import status
from megatron_ext.parallel.together import on_rank_zero
from megatron_ext.runs.logs import Metrics
from megatron_ext.training.callbacks.base import EVENTS, Callback, Run, TrainerCallback
from megatron_ext.training.state import TrainState
from megatron_ext.util.errors import RunError
from megatron_ext.util.text import quote
from megatron_ext.util.user_code import UserCode

# A callback's metric of one of these names replaces ours (docs/api.md).
_REPLACEABLE = re.compile(
    r"time|(eval_)?(token_accuracy|exact|sft_loss|answer_length|(chosen|rejected)_(log_prob|length))|eval_\w+/.+"
)


class CallbackFailed(status.AgreedStop):
    """This error reports a fault in a user's callback. The steps so far are valid, so they are saved."""


def _accepts(function: object, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def check_callback(code: UserCode) -> None:
    """Refuse a faulty callback before launch. Nothing is constructed here, since a constructor may open files."""
    callback = code.load()
    methods = [name for name in dir(callback) if name.startswith("on_") and callable(getattr(callback, name))]
    overridden = [
        name
        for name in methods
        if inspect.getattr_static(callback, name) is not getattr(Callback, name, None)
    ]
    if not overridden:
        raise code.refusal(callback, f"{code.name} is no callback; give it any of {', '.join(EVENTS)}")
    is_class = inspect.isclass(callback)
    if is_class and not _accepts(callback, 0):
        raise code.refusal(callback, f"{code.name} is made with no arguments; give them defaults")
    for name in overridden:
        method = getattr(callback, name)
        takes_self = is_class and inspect.isfunction(inspect.getattr_static(callback, name))
        if name not in EVENTS:
            raise code.refusal(method, f"{name} would never be called; the events are {', '.join(EVENTS)}")
        if not _accepts(method, 2 if takes_self else 1) or inspect.iscoroutinefunction(method):
            raise code.refusal(method, f"{name} must be a plain method with one argument: {name}(self, run)")


def _added_metrics(before: Metrics, after: Metrics) -> Metrics:
    added = {}
    for name, value in after.items():
        if name in before and (value is before[name] or value == before[name]):
            continue
        is_free = isinstance(name, str) and (name not in before or _REPLACEABLE.fullmatch(name))
        if is_free and hasattr(value, "__float__"):
            added[name] = float(value)
        else:
            raise ValueError(
                f"run.metrics[{quote(name)}] is set to {quote(value)}; add only new names, with numbers"
            )
    return added


def _refuse_other_changes(before: Run, after: Run) -> None:
    for name, value in vars(after).items():  # not only the fields, since a callback can set any name
        if name not in ("metrics", "stopping") and (name, value) not in vars(before).items():
            raise AttributeError(f"setting run.{name} has no effect; add to run.metrics, or call run.stop()")


class UserCallbacks(TrainerCallback):
    """This callback passes each event on to the user's callbacks, and tells all ranks what they did."""

    def __init__(self, codes: Sequence[UserCode], output: Path, total_steps: int) -> None:
        self.codes = codes
        self.run = Run(output, total_steps, 0)  # always this one object, since a callback may keep it
        self.instances: dict[int, object] = {}  # on rank 0, by place in `codes`
        self.failed = False

    def _show(self, event: str, state: TrainState, added: Metrics) -> None:
        """Update the `Run` that users' callbacks see, from the train state and the metrics that callbacks added."""
        run = self.run
        run.step = state.step
        run.metrics = state.all_metrics | added
        if event == "on_step_begin":
            run.step += 1
            run.metrics = {}
        elif event == "on_train_begin" and state.step:
            run.metrics = {}
        run.checkpoint = state.checkpoint
        run.stopping = run.stopping or state.stopped_by is not None
        run.interrupted = state.interrupted

    def _call_each(self, event: str, state: TrainState) -> tuple[Metrics, bool]:
        """Call the user's callbacks, and return the metrics that they added and whether one stopped the run."""
        added: Metrics = {}
        for place, code in enumerate(self.codes):
            self._show(event, state, added)
            before = replace(self.run, metrics=dict(self.run.metrics))
            with code.blamed(RunError):
                if place not in self.instances:
                    loaded = code.load()
                    self.instances[place] = loaded() if inspect.isclass(loaded) else loaded
                getattr(self.instances[place], event, lambda _: None)(self.run)
                _refuse_other_changes(before, self.run)
                added |= _added_metrics(before.metrics, self.run.metrics)
                if state.validation.key in added:
                    raise ValueError(
                        f"--best-by follows {state.validation.key}; give your metric another name"
                    )
                if added and event != "on_step_end":
                    raise ValueError(f"metrics added in {event} would not be logged; add them in on_step_end")
        return added, bool(self.run.stopping)

    def dispatch(self, event: str, state: TrainState) -> None:
        if self.failed:  # so that a faulty callback cannot stand in the way of the last save
            return
        status.enter(f"your callback's {event}")
        try:
            added, stopping = on_rank_zero(partial(self._call_each, event, state))
        except status.AgreedStop as error:
            self.failed = True
            raise CallbackFailed(str(error)) from None
        finally:
            sys.stdout.flush()  # a rank that fails is killed, and what was printed would be lost
        state.added_metrics |= added
        if stopping:
            state.stop("A callback")
