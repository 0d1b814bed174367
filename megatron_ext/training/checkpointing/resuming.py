"""Decide which checkpoints a run may continue from, before any rank starts."""

from pathlib import Path

from megatron_ext.hub.models import TRAINING_STATE, iteration_folders
from megatron_ext.job.job import Job
from megatron_ext.optim.registry import optimizer_spec
from megatron_ext.options.base import flags
from megatron_ext.options.job import JobOptions
from megatron_ext.options.loss import TASKS
from megatron_ext.options.metrics import needs_rewards
from megatron_ext.options.saving import SavingOptions
from megatron_ext.runs.output import Output
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError, NewerFormat, RunError
from megatron_ext.weights.containers.torch_dist import METADATA
from megatron_ext.weights.formats.run import training_state
from megatron_ext.weights.transforms.quantized import Quantized

DATA = "--data (by content)"
_MODEL = "--model (by content)"
VALIDATION_DATA = "the validation data (by content)"
JUDGING = "the rewards and sampling of validation"
_REFERENCE = "--reference-model (by content)"
_STARTING_MODEL = "the starting model"
_CORRECTED_READING = 5  # the first format of checkpoints whose runs read rows and media as today's do
_OPTIMIZER = "the optimizer's state"
END_TOKEN = "--end-token"
_ROPE_SCALING = "--rope-scaling"
TRAIN_TURNS = "--train-turns"  # a checkpoint that lacks this key was trained on answers as rendered
# Only the runs that use these options store them.
_IF_ABSENT = {
    _OPTIMIZER: ["exp_avg", "exp_avg_sq"],
    training_state.QUANTIZE: "off",
    training_state.FROM_SCRATCH: False,
    _ROPE_SCALING: "off",
    "--global-batch-size": "not set",
    "--global-batch-tokens": "not set",
    "--drop-last": False,
    "--balance-by-layer": False,
    END_TOKEN: "template",
}


def _judging(options: JobOptions) -> str:
    """Describe what decides a validation's rewards. A function counts by its name, so that it can be mended."""
    sampling = options.sampling
    settings: dict[str, object] = {
        "reward": options.reward_names,
        "reward_weights": options.reward_weights or [1.0] * len(options.reward_names),
        "max_new_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
    }
    if sampling.temperature:
        settings |= {"answers": sampling.answers, "top_p": sampling.top_p, "top_k": sampling.top_k}
    return " ".join(flags(settings))


def resume_signature(job: Job) -> dict[str, object]:
    """Return what a resumed run must share with the run that it continues. Layout, length and rates may change.

    Checkpoints store these keys, and only those that both runs have are compared, so none may be renamed.
    """
    options = job.options
    policy = job.policy
    signature: dict[str, object] = {
        "--task": options.task,
        "--seed": options.seed,
        "--shuffle": options.shuffle,
        **dict([options.global_batch]),
        **job.objective.signature(),
        TRAIN_TURNS: options.train_turns,
        "--balance-loss": options.balance_loss,
        "--dtype": job.dtype,
        "what is frozen": list(policy.frozen),
        "LoRA": policy.lora is not None,
        "--add-tokens": policy.additions.names,
        _MODEL: policy.digest,
        DATA: job.data.train.fingerprint,
    }
    if job.objective.needs_reference:
        signature[_REFERENCE] = job.reference.digest if job.reference else _STARTING_MODEL
    if job.teacher:
        signature["--teacher (by content)"] = job.teacher.digest
    if job.data.held_out is not None:
        signature[VALIDATION_DATA] = job.data.held_out.fingerprint
    if options.reward:
        signature[JUDGING] = _judging(options)
    if policy.quantization:
        signature[training_state.QUANTIZE] = policy.quantization
    if policy.rope_scaling:
        signature[_ROPE_SCALING] = str(policy.rope_scaling)
    if options.balance_by_layer:
        signature["--balance-by-layer"] = True
    state_names = list(optimizer_spec(options).state_names)
    if state_names != _IF_ABSENT[_OPTIMIZER]:
        signature[_OPTIMIZER] = state_names
    if options.drop_last:
        signature["--drop-last"] = True
    if job.end_swap:
        signature[END_TOKEN] = "model"
    if options.from_scratch:
        signature[training_state.FROM_SCRATCH] = True
    if lora := policy.lora:
        signature |= {
            "LoRA rank": lora.rank,
            "LoRA alpha": lora.alpha,
            "LoRA dropout": lora.dropout,
            "LoRA targets": list(lora.targets),
            "LoRA rank_stabilised": lora.rank_stabilised,
            "LoRA init": lora.init,
            "LoRA also_train": list(lora.also_train),
            "LoRA components": list(lora.components),
        }
    return signature


def chosen_checkpoint(options: SavingOptions) -> Path | None:
    """Return the folder that `--resume-from` names, if that option is given."""
    return options.resume_from.expanduser().resolve() if options.resume_from else None


def _changes(job: Job, record: training_state.CheckpointRecord) -> dict[str, str]:
    """Describe each change that forbids resuming a checkpoint, and a change of training data even if allowed."""
    options = job.options
    now = _IF_ABSENT | resume_signature(job)
    # Older checkpoints knew no reference but the starting model.
    then = {_REFERENCE: _STARTING_MODEL} | _IF_ABSENT | record.resume_signature
    compares_steps = (options.keep_best or options.early_stop) and not options.allow_changed_data
    if not compares_steps:
        then.pop(VALIDATION_DATA, None)
    if not (compares_steps and needs_rewards(options.best_by)):
        then.pop(JUDGING, None)
    changed = [key for key in then if now.get(key, then[key]) != then[key]]
    if changed == [TRAIN_TURNS]:  # the samples are the same, so the option makes no difference to them
        return {}
    if {training_state.QUANTIZE, training_state.FROM_SCRATCH, _ROPE_SCALING}.intersection(changed):
        # The models' fingerprints cover these options, so naming them as well would only confuse.
        changed = [key for key in changed if key not in (_MODEL, _REFERENCE)]
    for signature in (then, now):
        if "--loss" in changed and signature["--loss"] == "sigmoid" and TASKS[options.task].other_losses:
            signature["--loss"] = "not set"  # such a task stores the default, which it does not read
    return {key: f"{key} was {then[key]} and is now {now[key]}" for key in changed}


def _check_continues(job: Job, path: Path, record: training_state.CheckpointRecord) -> None:
    if record.weights_only:
        raise InputError(
            f"cannot resume {path}: it was saved with --save-weights-only, so it has no optimizer state. Give it "
            "as --model with another --output, or choose a whole checkpoint with --resume-from"
        )
    changes = _changes(job, record)
    if job.options.allow_changed_data and DATA in changes:
        del changes[DATA]
        progress.warn(f"the samples differ from those of {path}, so some may be skipped or seen twice")
    if changes:
        advice = "Restore that, or choose another --output"
        if job.options.resume_from:
            advice = "Restore that, or start a new run with this checkpoint as --model"
        option, _ = job.options.global_batch
        if option in changes and option in record.resume_signature and job.options.gradient_accumulation:
            advice = (
                f"--gradient-accumulation makes the batch size follow the layout; give {option} "
                f"{record.resume_signature[option]} in its place, or choose another --output"
            )
        is_exact = isinstance(job.policy.weights, Quantized) and job.policy.weights.holds_adapters
        if _MODEL in changes and record.rounds_adapters and is_exact:
            advice = (
                "The run rounded the adapter in --model, which this release keeps exact; start a new run, with "
                "this checkpoint as --model to keep what it has learnt"
            )
        if DATA in changes:
            cause = "If the files are the same, this release corrects how they are read (see CHANGELOG.md). "
            advice += f". {cause}" if record.format < _CORRECTED_READING else ". "
            advice += "To go on with the samples as they are now, add --allow-changed-data"
        elif VALIDATION_DATA in changes or JUDGING in changes:
            advice += ". To look for the best step anew from here, add --allow-changed-data"
        raise InputError(f"cannot resume {path}: {'; '.join(changes.values())}. {advice}")
    if record.step > job.schedule.steps:
        raise InputError(f"{path} is past this run's {job.schedule.steps} steps; raise --steps or --epochs")


def check_is_checkpoint(folder: Path) -> None:
    if not (folder / TRAINING_STATE).is_file():
        nearby = (iteration_folders(root) for root in (folder, folder / "checkpoints", folder.parent))
        choices = ", ".join(map(str, list(next(filter(None, nearby), {}).values())[-5:]))
        advice = (
            f"choose one of {choices}" if choices else "name a folder such as RUN/checkpoints/iter_0000500"
        )
        raise InputError(f"--resume-from {folder} is not a checkpoint of train; {advice}")


def chosen_step(job: Job, folder: Path) -> int:
    """Check the checkpoint of `--resume-from`, and return its step. If it is damaged, fail rather than try another."""
    _check_readable(folder)
    record, _ = training_state.open_checkpoint(folder)
    _check_continues(job, folder, record)
    return record.step


def pass_over(error: InputError) -> str:
    """Warn that a checkpoint is skipped, and return what is wrong with it."""
    progress.warn(f"passing over a damaged checkpoint: {error.problem}")
    return error.problem


def none_is_intact(output: Output, damage: str) -> str:
    return (
        f"{output.folder} has no complete checkpoint: {damage}. Restore one from a copy, or choose another "
        "--output to start again"
    )


def _check_readable(folder: Path) -> None:
    """Fail if a checkpoint's file is there but cannot be opened. That is no damage, so it must not cost steps."""
    try:
        for path in folder.iterdir():
            if path.suffix == ".distcp" or path.name in (METADATA, TRAINING_STATE):
                path.open("rb").close()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise RunError(f"cannot read {error.filename}: {error.strerror}; fix that and run again") from None


def resumable_steps(job: Job, output: Output) -> list[int]:
    """Return the steps whose checkpoints the run can resume, the newest first.

    The ranks check a checkpoint's tensors only as they load it, and may then need the next one.
    """
    steps: list[int] = []
    damage = None
    for step in reversed(output.saved_steps()):
        _check_readable(output.checkpoint(step))
        try:
            record, _ = training_state.open_checkpoint(output.checkpoint(step))
            if record.step != step:
                raise InputError(f"{output.checkpoint(step)} holds step {record.step}")
        except NewerFormat:
            if not steps:
                raise
        except InputError as error:
            damage = pass_over(error)
        else:
            if not steps:
                _check_continues(job, output.checkpoint(step), record)
            allowed = {DATA} if job.options.allow_changed_data else set()
            if not record.weights_only and _changes(job, record).keys() <= allowed:
                steps.append(step)
    if not steps and damage:
        raise InputError(none_is_intact(output, damage))
    finished = [name for name in ("model", "adapter") if (output.folder / name).exists()]
    if not steps and finished:
        raise InputError(
            f"{output.folder} holds a finished run with no checkpoint to resume; to train on, give "
            f"{output.folder / finished[0]} as --{finished[0]} and choose another --output"
        )
    return steps
