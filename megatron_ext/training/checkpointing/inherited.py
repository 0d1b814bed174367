"""Give a resumed run what it inherits from its checkpoints: options that are not given again, and validation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from megatron_ext.hub.configs import read_settings
from megatron_ext.job.job import Job
from megatron_ext.models.lora_spec import ALL_LINEAR
from megatron_ext.options.job import JobOptions
from megatron_ext.options.metrics import needs_rewards
from megatron_ext.runs.best_step import ValidationHistory
from megatron_ext.runs.logs import recorded_steps
from megatron_ext.runs.output import Output
from megatron_ext.training.checkpointing import resuming
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.files import JsonObject
from megatron_ext.util.run_files import RUN_RECORD
from megatron_ext.weights.formats.run.training_state import CheckpointRecord, read_state


def _intact_records(checkpoints: Iterable[Path]) -> Iterator[CheckpointRecord]:
    for folder in checkpoints:
        with suppress(InputError):
            yield read_state(folder)


def _had_keep_best(record: CheckpointRecord, checkpoint: Path) -> bool:
    if record.keep_best is not None:
        return record.keep_best
    run_record = read_settings(checkpoint.parent.parent, RUN_RECORD)  # checkpoints before format 5 do not say
    return bool(run_record.get("options", {}).get("keep_best"))


def with_options_as_begun(options: JobOptions, output: Output) -> JobOptions:
    """Return the options with the choices of the run that is resumed, for those that the user does not give."""
    checkpoints = []
    if chosen := resuming.chosen_checkpoint(options):
        checkpoints = [chosen]
    elif options.resume:
        checkpoints = [output.checkpoint(step) for step in reversed(output.saved_steps())]
    record = next(_intact_records(checkpoints), None)
    if record is None:
        return options
    signature = record.resume_signature
    begun: dict[str, object] = {"end_token": signature.get(resuming.END_TOKEN, "template")}
    if signature.get(resuming.TRAIN_TURNS, "rendered") == "rendered":  # as in a run from before the option
        begun["train_turns"] = "rendered"
    if signature.get("LoRA targets") == [ALL_LINEAR]:
        begun["lora_targets"] = [ALL_LINEAR]
    validates = options.eval_data or options.eval_split
    if validates and not options.given("keep_best") and _had_keep_best(record, checkpoints[0]):
        begun["keep_best"] = True
        progress.say(
            "The run goes on with --keep-best, as it began; --keep-best false exports the last step instead"
        )
    if validates and not options.given("best_by") and record.best_by != options.best_by:
        begun["best_by"] = record.best_by
        progress.say(f"The run goes on with --best-by {record.best_by}, as it began")
    return options.changed(**{name: value for name, value in begun.items() if not options.given(name)})


def _recorded_validation(output: Output, record: CheckpointRecord, metric: str) -> ValidationHistory:
    """Return a checkpoint's validations, completed from the log, since saving precedes a step's validation.

    The checkpoint stores one metric. Any other comes from the log alone, for the same steps.
    """
    stored = dict(record.validation)
    history = ValidationHistory(dict(stored) if metric == record.best_by else {}, metric)
    lists_steps = (
        resuming.VALIDATION_DATA in record.resume_signature
    )  # older checkpoints store no validations
    for metrics in recorded_steps(output.metrics, 0):
        step = metrics["step"]
        is_this_search = step in stored or step == record.step or not lists_steps
        if is_this_search and step <= record.step and step not in history.values:
            history.record(metrics)
    return history


def _conditions(signature: JsonObject, metric: str) -> tuple[object, object]:
    """Return what two validations must share for their values of a metric to compare."""
    judging = signature.get(resuming.JUDGING) if needs_rewards(metric) else None
    return signature.get(resuming.VALIDATION_DATA), judging


def validation_so_far(job: Job, output: Output, record: CheckpointRecord) -> ValidationHistory:
    """Return the validations that a run goes on with. Those on other data or rewards would not compare."""
    metric = job.options.best_by
    now = resuming.resume_signature(job)
    if resuming.VALIDATION_DATA not in now:
        return ValidationHistory()
    then = {resuming.VALIDATION_DATA: now[resuming.VALIDATION_DATA]} | record.resume_signature
    if _conditions(then, metric) != _conditions(now, metric):
        return ValidationHistory(metric=metric)
    return _recorded_validation(output, record, metric)


def earlier_best_steps(job: Job, output: Output) -> set[int]:
    """Return the saved steps that `--keep-best` chose earlier, except by the metric and data that this run ranks by."""
    searches = defaultdict(list)
    for record in _intact_records(map(output.checkpoint, output.saved_steps())):
        if record.keep_best is not False and resuming.VALIDATION_DATA in record.resume_signature:
            searches[record.best_by, _conditions(record.resume_signature, record.best_by)].append(record)
    if job.options.keep_best:
        metric = job.options.best_by
        searches.pop((metric, _conditions(resuming.resume_signature(job), metric)), None)
    best = set()
    for (metric, _), records in searches.items():
        steps = [record.step for record in records]
        best.add(_recorded_validation(output, records[-1], metric).best(steps) or steps[-1])
    return best
