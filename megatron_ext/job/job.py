"""Resolve options into a job before any rank starts, and refuse whatever would fail later."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from megatron_ext import __version__
from megatron_ext.data.loading import TrainingData
from megatron_ext.data.samples import conversations_of
from megatron_ext.data.tokenize.tokenizer import load_tokenizer
from megatron_ext.families import read_media_format
from megatron_ext.families.rope_scaling import warn_adapter_lacks
from megatron_ext.hub.models import model_folder
from megatron_ext.job.costs import unit_costs
from megatron_ext.job.datasets import load_data
from megatron_ext.job.end_token import EndSwap, answer_stop_ids, choose_end_swap, record_end_swap
from megatron_ext.job.foreign_runs import settle_foreign
from megatron_ext.job.layouts import check_layout
from megatron_ext.job.media_limits import record_limits, with_inherited_limits
from megatron_ext.job.model_plan import ModelPlan, Sizing
from megatron_ext.job.schedule import Schedule, with_global_batch
from megatron_ext.job.starting_weights import check_weight_options, open_policy, spec_for
from megatron_ext.job.tuning import check_fits_data, check_trained_weights
from megatron_ext.models.cuts import stage_layers
from megatron_ext.models.spec import ModelSpec
from megatron_ext.objectives import objective_for
from megatron_ext.objectives.base import Objective
from megatron_ext.optim.learning_rates import LearningRates
from megatron_ext.optim.registry import optimizer_spec
from megatron_ext.options.base import dropping_lenient
from megatron_ext.options.commands.convert import ExpertLayout
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.hardware import Hardware, detect
from megatron_ext.parallel.launch.rendezvous import torchrun_ranks
from megatron_ext.parallel.layout import Layout
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.weights.export.untrained import note_no_companions
from megatron_ext.weights.formats.hf.model_files import ModelFiles, read_model_files
from megatron_ext.weights.formats.peft.opening import fit_adapter
from megatron_ext.weights.formats.run.training_state import BaseRecord
from megatron_ext.weights.tensors import DTYPES
from megatron_ext.weights.transforms.classifier import describe_classifier

# Paths, which may differ between nodes. What they hold is compared instead.
_BY_CONTENT = {"model", "data", "eval_data", "adapter", "output", "chat_template", "media_folder"}
_BY_CONTENT |= {"reference_model", "teacher", "resume_from", "dataset_info"}
_USER_CODE = {"loss", "callback", "reward"}
_PER_NODE = {"nproc", "threads", "workers", "resume", "overwrite"}
AnyJobOptions = TypeVar("AnyJobOptions", bound=JobOptions)
ReadData = Callable[[JobOptions, Objective, ModelPlan], TrainingData]


@dataclass(frozen=True)
class Job:
    """A job is a whole run, with every choice made and every input checked. Each rank gets a copy."""

    options: JobOptions
    objective: Objective
    policy: ModelPlan  # the model that trains, or that `evaluate` scores
    data: TrainingData
    hardware: Hardware
    base: BaseRecord  # the base model that checkpoints and adapters name, since they lack its frozen weights
    expert_layout: ExpertLayout  # of the files that the policy came in, which its export keeps
    model_files: ModelFiles  # for exports; read now, since the model's folder may be gone by then
    reference: ModelPlan | None = None  # if the objective's reference model is not the starting policy
    teacher: ModelPlan | None = None
    end_swap: EndSwap | None = None  # if answers end with the model's own token, and not the template's
    stop_ids: tuple[int, ...] = ()  # the tokens at which a generated answer ends
    reads_weights: bool = True  # False for a job that is only planned, whose weights are stand-ins
    sizing: Sizing | None = None  # if it is settled beforehand, and not from the memory that ranks find free

    @property
    def layout(self) -> Layout:
        return self.policy.layout

    @property
    def dtype(self) -> str:
        return self.policy.dtype

    @property
    def second_model(self) -> ModelPlan | None:
        """Return the teacher or the separate reference model, which scores the data before the policy is built."""
        return self.teacher or self.reference

    @property
    def models(self) -> list[ModelPlan]:
        return [model for model in (self.policy, self.reference, self.teacher) if model]

    def with_models(self, change: Callable[[ModelPlan], ModelPlan]) -> "Job":
        reference = change(self.reference) if self.reference else None
        teacher = change(self.teacher) if self.teacher else None
        return replace(self, policy=change(self.policy), reference=reference, teacher=teacher)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.of(self.options, self.data)

    @cached_property
    def learning_rates(self) -> LearningRates:
        return LearningRates(self.options, _peak_lr(self.objective, self.options), self.schedule.steps)

    @property
    def eval_every(self) -> int:
        return self.options.eval_every or self.schedule.steps_per_epoch

    def identity(self) -> dict[str, object]:
        """Return the versions, fingerprints and options that all of the job's ranks must have in common."""
        held_out = self.data.held_out
        packages = ("megatron-core", "torch", "transformers")
        return {
            **{f"the version of {name}": version(name) for name in packages},
            "the version of megatron-ext": __version__,
            "the device": self.hardware.name,
            "the model's fingerprint": self.policy.digest,
            "the second model's fingerprint": self.second_model.digest if self.second_model else None,
            "the data's fingerprint": self.data.train.fingerprint,
            "the held-out data's fingerprint": held_out.fingerprint if held_out else None,
            **self.options.model_dump(exclude=_BY_CONTENT | _USER_CODE | _PER_NODE),
            "loss": self.objective.signature()["--loss"],
            "the number of callbacks": len(self.options.callback or ()),
            "dtype": self.dtype,
        }


def _peak_lr(objective: Objective, options: JobOptions) -> float:
    if options.lr is not None:
        return options.lr
    return objective.default_lr * (10 if options.uses_lora else 1)


class _Settled(NamedTuple, Generic[AnyJobOptions]):
    """A `_Settled` holds the parts of a job that follow from its options and its model's config alone."""

    options: AnyJobOptions
    objective: Objective
    folder: Path
    spec: ModelSpec
    ranks: int
    hardware: Hardware  # as those ranks use it


def _settle(options: AnyJobOptions, hardware: Hardware, runs_here: bool) -> _Settled[AnyJobOptions]:
    objective = objective_for(options)
    peak = _peak_lr(objective, options)
    if options.min_lr > peak:
        raise InputError(f"--min-lr {options.min_lr:g} is above --lr {peak:g}; lower it")
    check_weight_options(options)
    folder = model_folder(options.model, weights=False)
    spec = spec_for(objective, folder)
    ranks = torchrun_ranks() if runs_here else None
    if ranks:
        options.refuse("nproc", because="under torchrun, which starts the ranks")
        hardware = hardware.hosting(int(os.environ["LOCAL_RANK"]) + 1, may_share=False)
    else:
        ranks = options.nproc or hardware.gpus() or options.fewest_ranks
        hardware = hardware.hosting(ranks)
    options = with_global_batch(settle_foreign(options, spec, folder, ranks), ranks)
    return _Settled(options, objective, folder, spec, ranks, hardware)


def settle_options(options: AnyJobOptions, hardware: Hardware, *, runs_here: bool) -> AnyJobOptions:
    """Fill in the options that depend on the model or on the number of ranks, such as the global batch size."""
    return dropping_lenient(options, lambda kept: _settle(kept, hardware, runs_here)).options


def _check_schedule(options: JobOptions, objective: Objective, data: TrainingData) -> None:
    if options.data:  # without it, nothing says how long the run is
        schedule = Schedule.of(options, data)
        schedule.check()
        LearningRates(options, _peak_lr(objective, options), schedule.steps).check()


def _exported_files(
    options: JobOptions, policy: ModelPlan, data: TrainingData, end_swap: EndSwap | None
) -> ModelFiles:
    """Return the config, tokenizer and other files that go beside the policy's weights in every export."""
    folder = policy.folder
    if not options.data:  # a job that is only planned
        return read_model_files(folder)
    stops = (end_swap.model, *data.stop_token_ids) if end_swap else data.stop_token_ids
    model_files = read_model_files(folder, DTYPES[policy.dtype], data.tokenizer_use, stops)
    policy.additions.record(model_files, policy.spec)
    record_end_swap(model_files, end_swap, data)
    media_format = data.media_format
    if media_format is None and options.chosen_limits:  # a run on text passes on the limits that it inherited
        media_format = read_media_format(folder, options)
    if media_format:
        record_limits(model_files, folder, media_format)
    if policy.spec.decoder.is_classifier:
        # A conversation's last token comes before its stand-in target.
        endings = {int(side.ids[-2]) for side in conversations_of(data.train[0])}
        tokenizer = load_tokenizer(folder, added=policy.additions.tokens)
        describe_classifier(model_files, policy.spec, tokenizer, {*endings, *data.stop_token_ids})
    model_files.record_rope_scaling(policy.rope_scaling)
    if policy.lora and options.trains:
        warn_adapter_lacks(policy.rope_scaling)
    if options.from_scratch:
        note_no_companions(model_files)
    return model_files


def _build_job(
    options: JobOptions, settled: _Settled[JobOptions], reads_weights: bool, read_data: ReadData
) -> Job:
    """Open a job's model and data, with the cheapest checks first: before any download, tokenizing or hashing."""
    objective = settled.objective
    hardware = settled.hardware
    layout = check_layout(options, settled.spec, settled.ranks)
    dtype = options.dtype or hardware.default_dtype()
    hardware.check_options(options, dtype)
    optimizer_spec(options).check_hardware(hardware)

    options, model, policy = open_policy(
        options, objective, settled.folder, settled.spec, layout, dtype, reads_weights
    )
    check_trained_weights(options, policy, reads_weights)

    options = with_inherited_limits(options, policy.adapter_folder or policy.folder)
    data = read_data(options, objective, policy)
    _check_schedule(options, objective, data)
    check_fits_data(options, policy, data)
    end_swap = choose_end_swap(options, policy, data)
    model_files = _exported_files(options, policy, data, end_swap)

    base = model.as_base()
    if policy.adapter and reads_weights:
        fit_adapter(policy.adapter, base)
    costs = unit_costs(policy.spec, policy.trained_weights, data.train)
    stages = stage_layers(costs, layout.stages, options.pipeline_cuts, policy.spec.units)
    return Job(
        options=options,
        objective=objective,
        policy=replace(policy, stages=stages).fingerprinted(model).quantized(options.scheme),
        data=data,
        hardware=hardware,
        base=base.record,
        expert_layout=model.expert_layout,
        model_files=model_files,
        end_swap=end_swap,
        stop_ids=answer_stop_ids(policy, data, end_swap),
        reads_weights=reads_weights,
    )


def prepare_job(
    options: JobOptions,
    hardware: Hardware | None = None,
    *,
    reads_weights: bool = True,
    read_data: ReadData = load_data,
) -> Job:
    """Resolve options into a job. `scores.opening.with_second_model` then adds any teacher or reference model."""
    found = hardware or detect()
    # Settling sets lenient options, so the building must be able to start again without it.
    settled = dropping_lenient(options, lambda kept: _settle(kept, found, reads_weights))
    job = dropping_lenient(settled.options, lambda kept: _build_job(kept, settled, reads_weights, read_data))
    if job.options.fp8 and job.objective.needs_reference:
        progress.warn(
            "FP8 scales depend on what shares a microbatch, which adds noise to the margins; reference scores "
            "are not shared with other runs, and dropping --fp8 removes the noise"
        )
    return job
