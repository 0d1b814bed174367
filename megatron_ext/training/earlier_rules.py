"""A resumed run reads its data by the rules that it began with, so that its samples and labels stay the same."""

from contextlib import suppress

from megatron_ext.checkpoint.formats.training_state import TrainingState, read_state
from megatron_ext.objectives.base import TRAIN_TURNS
from megatron_ext.options.job import JobOptions
from megatron_ext.training.output import Output
from megatron_ext.training.resuming import FIRST_RULES, chosen_checkpoint
from megatron_ext.util.errors import InputError


def _latest_state(options: JobOptions, output: Output) -> TrainingState | None:
    folders = [output.checkpoint(step) for step in reversed(output.saved_steps()) if options.resume]
    for folder in [chosen] if (chosen := chosen_checkpoint(options)) else folders:
        with suppress(InputError):
            return read_state(folder)
    return None


def began_under_first_rules(options: JobOptions, output: Output) -> bool:
    """Those for videos and tokenizers."""
    state = _latest_state(options, output)
    return state is not None and (state.format == 1 or FIRST_RULES in state.course)


def with_turns_as_begun(options: JobOptions, output: Output) -> JobOptions:
    """A run from before `--train-turns` keeps training each answer as rendered, unless the option says otherwise."""
    state = _latest_state(options, output)
    if (
        state is None
        or options.given("train_turns")
        or state.course.get(TRAIN_TURNS, "rendered") != "rendered"
    ):
        return options
    return options.implying(train_turns="rendered")
