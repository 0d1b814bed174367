"""Write a run's finished model, from its last step or its best. All ranks call `export` together."""

from functools import partial
from pathlib import Path

from megatron_ext.engine.engine import Engine
from megatron_ext.job.job import Job
from megatron_ext.parallel import status
from megatron_ext.parallel.together import on_rank_zero, together
from megatron_ext.runs.best_step import ValidationHistory, export_command
from megatron_ext.runs.record import note_export
from megatron_ext.training.checkpointing.checkpoints import load_weights
from megatron_ext.training.checkpointing.resuming import pass_over
from megatron_ext.training.checkpointing.saving import Saver
from megatron_ext.training.state import TrainState
from megatron_ext.training.trainer import Trainer
from megatron_ext.util import progress
from megatron_ext.util.digests import file_digest
from megatron_ext.weights.export.live import export_adapter, export_model
from megatron_ext.weights.formats.peft import files as peft


def _describe_model(job: Job, output: Path, folder: Path) -> None:
    job.model_files.write(folder)
    if job.policy.lora:  # so that a later run does not apply the adapter a second time
        adapter = output / "adapter" / f"{peft.STEM}.safetensors"
        (folder / peft.MERGED_MARK).write_text(file_digest(adapter) + "\n")


def _write(job: Job, engine: Engine, folder: Path, writer_ranks: list[int]) -> list[Path]:
    written = []
    policy = job.policy
    frozen = on_rank_zero(policy.frozen_dtypes) if job.options.merge_lora else {}
    if frozen or any(map(policy.spec.carries, policy.weights.shapes)):  # those tensors are read only now
        together(policy.check_unchanged)
    if policy.lora:
        export_adapter(
            engine.model, folder / "adapter", job.model_files, policy.weights, job.base, engine.pissa_start
        )
        written.append(folder / "adapter")
    if job.options.merge_lora:
        describe = partial(_describe_model, job, folder)
        export_model(
            engine.model, folder / "model", describe, policy.weights, job.expert_layout, writer_ranks, frozen
        )
        written.append(folder / "model")
    return written


def _load_best(engine: Engine, saver: Saver, validation: ValidationHistory) -> int:
    """Load the weights of the best checkpoint that is intact, and return its step."""
    # The last step may not have been validated, and it is still better than no model.
    for step in dict.fromkeys([*validation.ranked(saver.kept), max(saver.kept)]):
        try:
            load_weights(engine, saver.output.checkpoint(step))
        except status.AgreedRefusal as error:
            damage = pass_over(error)
        else:
            return step
    raise status.AgreedStop(f"--keep-best found no intact checkpoint to export: {damage}")


def _export_advice(saver: Saver, validation: ValidationHistory, exported: int) -> str:
    better = validation.better_than(exported, saver.kept)
    lost = "It has no checkpoint here; --keep-best keeps and exports the best step"
    if better is None:
        return lost
    command = export_command(saver.output.folder, saver.output.checkpoint(better))
    if better == validation.best():
        return f"To export it: {command}"
    return f"{lost}. To export the best that has one, {validation.describe(better)}: {command}"


def _compare_steps(saver: Saver, state: TrainState, exported: int) -> None:
    """Tell the user if validation saw a better model than the exported one, or than the last."""
    validation = state.validation
    describe = validation.describe
    best = validation.best()
    if best is None:
        return
    last = max(validation.values)
    is_worse = validation.better_than(exported, validation.values) is not None
    if exported == best != state.step and validation.values[best] == validation.values.get(state.step):
        progress.say(f"The last, {describe(state.step)}, was no better, and the earlier step wins a tie")
    elif exported == best != state.step:
        progress.say(f"The best was {describe(best)}, not the last, {describe(state.step)}")
    elif is_worse and (best != last or exported in validation.values):
        advice = _export_advice(saver, validation, exported)
        progress.warn(f"{describe(exported)} is not the best; that is {describe(best)}. {advice}")
    if not validation.beats_start():
        progress.warn(
            f"no step has a {validation.better_word} {validation.label} than the starting model, {describe(0)}"
        )


def export(trainer: Trainer) -> None:
    """Write `model/` and `adapter/` from the last step, or from the best one with `--keep-best`."""
    job = trainer.job
    state = trainer.state
    saver = trainer.saver
    output = saver.output
    step = state.step
    holds_last_step = not job.options.keep_best or state.validation.best(saver.kept) in (None, step)
    if holds_last_step:
        trainer.refuse_diverged()
    else:
        step = _load_best(trainer.engine, saver, state.validation)
    status.enter("export")
    try:
        written = _write(job, trainer.engine, output.folder, saver.writer_ranks)
    except (OSError, status.AgreedStop) as error:
        if holds_last_step:
            trainer.rescue()
        cause = error.strerror if isinstance(error, OSError) else error
        again = ""
        if step in saver.kept:
            how = "--resume" if saver.can_resume else f"`convert {output.checkpoint(step)}`"
            again = f". Fix that, and {how} will write it"
        raise status.AgreedStop(
            f"could not write the finished model in {output.folder}: {cause}{again}"
        ) from None
    on_rank_zero(lambda: note_export(output.folder, step))
    progress.say(f"Exported {state.validation.describe(step)} to {' and '.join(map(str, written))}")
    _compare_steps(saver, state, step)
