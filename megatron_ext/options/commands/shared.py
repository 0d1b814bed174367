"""Define the options that `generate` and `chat` share with `train`, and turn them into those of a job."""

import os
from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, PrivateAttr, create_model

from megatron_ext.options.base import Options, Text, Texts, flag
from megatron_ext.options.foreign.pending import Pending
from megatron_ext.options.foreign.reading import is_foreign
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.options.job import JobOptions
from megatron_ext.options.layout import LayoutOptions
from megatron_ext.options.media import MediaOptions
from megatron_ext.options.rewards import RewardOptions
from megatron_ext.options.yaml_file import read_options_file
from megatron_ext.util.errors import InputError
from megatron_ext.util.run_files import run_that_wrote

# A run has options of these names too, but they are about its own folder, its loss or its validation.
_NOT_FROM_A_RUN = {
    "output",
    "resume",
    "overwrite",
    *SamplingOptions.model_fields,
    *RewardOptions.model_fields,
}


def borrowed(name: str, title: str, source: type[Options], names: Collection[str]) -> Any:
    """Return a section of options with some of another class's fields. That class still checks how they combine."""
    chosen: dict[str, Any] = {
        option: (source.model_fields[option].annotation, copy(source.model_fields[option]))
        for option in names
    }
    section = create_model(name, __base__=Options, __module__=__name__, **chosen)
    section.title = title
    return section


ModelWeights = borrowed(
    "ModelWeights", "Weights", JobOptions, ("quantize", "double_quantize", "rope_scaling", "dtype")
)
_SPLITS = ("nproc", "tp", "pp", "cp", "ep", "virtual_stages", "pipeline_cuts", "sequence_parallel")
ModelLayout = borrowed(
    "ModelLayout",
    LayoutOptions.title,
    JobOptions,
    (*_SPLITS, "micro_batch_tokens", "kernels", "threads", "timeout"),
)
PromptFormat = borrowed(
    "PromptFormat", "Prompts", JobOptions, ("chat_template", "chat_template_kwargs", "system", "sep_token")
)


class _JobThatAnswers(JobOptions):
    """These options describe a job that loads a model and trains nothing. A chat has no data."""

    trains: ClassVar[bool] = False

    data: Texts = Field(default=[])


def _about_prompts(pending: Pending) -> Pending:
    """Return those of another tool's pending settings that change a prompt, or say where the data is."""
    kept = ["prompt_format", "processor_limits_images", "on_modelscope"]
    kept += [field.name for field in fields(Pending) if field.name.endswith("_area")]
    folder = pending.folder._replace(test=None) if pending.folder else None
    return Pending(**{name: getattr(pending, name) for name in kept}, folder=folder)


def _as_from_a_run(values: Mapping[str, object], overrides: Mapping[str, object]) -> dict[str, object]:
    """Return the options of a run's YAML file that mean the same for generation."""
    left_out = {*_NOT_FROM_A_RUN, "micro_batch_tokens", "scoring_layout"}
    if values.get("overlong") != "drop":  # a prompt cannot be cut
        left_out.add("overlong")
    if not values.get("rope_scaling"):  # the limit on training's samples then says nothing about the model
        left_out.add("max_length")
    model = overrides.get("model")
    if isinstance(model, str | Path) and run_that_wrote(Path(model).expanduser()):
        left_out.add("adapter")  # a run's result already has the adapter that the run started from
    return {name: value for name, value in values.items() if name not in left_out}


def _say_how_read(config: object, unused: Collection[str], overrides: Mapping[str, object]) -> None:
    from megatron_ext.util import progress  # it imports rich, which `--help` does without

    if os.environ.get("RANK", "0") != "0":
        return
    if unused:
        progress.say(f"These options of the run in {config} are not used: {', '.join(sorted(unused))}")
    if not overrides.keys() & {"model", "adapter"}:
        progress.say(
            "The model is the one that this run starts from; give a trained one as --model or --adapter"
        )


class ModelOptions(ModelWeights, ModelLayout, PromptFormat, MediaOptions):  # type: ignore[misc, valid-type]
    """These options say which model answers, how it is held and how its prompts are built."""

    title = "Model"

    model: Text
    """A model folder or hub name, a checkpoint, or an adapter, which is merged into its base model."""
    adapter: Text | None = None
    """A PEFT adapter or a LoRA checkpoint to put on --model."""
    max_length: int | None = None
    """A prompt must have fewer tokens than this (default: the model's context)."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of the draws (default: 0)."""

    _pending: Pending | None = PrivateAttr(None)

    @classmethod
    def _refuse_training_options(cls, overrides: Mapping[str, object]) -> None:
        for name in overrides:
            if name in JobOptions.model_fields and name not in cls.model_fields:
                raise InputError(f"{flag(name)} has no effect on this command", "remove it")

    @classmethod
    def _load_foreign(cls, config: str | Path, overrides: Mapping[str, object]) -> Self:
        """Read another tool's run as `train` does, and keep what it says about the model and the prompts."""
        shared = (cls.model_fields.keys() & JobOptions.model_fields.keys()) - _NOT_FROM_A_RUN
        run = _JobThatAnswers.load(config, {name: overrides[name] for name in shared & overrides.keys()})
        values = _as_from_a_run({name: getattr(run, name) for name in run.given(*shared)}, overrides)
        options = cls.parse(values | dict(overrides), filter(run.is_lenient, values))
        options._pending = _about_prompts(run.pending or Pending())
        _say_how_read(config, run.model_fields_set - values.keys() - overrides.keys(), overrides)
        return options

    @classmethod
    def load(cls, config: str | Path | None, overrides: Mapping[str, object]) -> Self:
        """Read a YAML file of these options or of a run's, if there is one, with `overrides` on top."""
        cls._refuse_training_options(overrides)
        values = read_options_file(Path(config)) if config else {}
        others = {name: value for name, value in values.items() if name not in cls.model_fields}
        if config and is_foreign(others):
            return cls._load_foreign(config, overrides)
        of_a_run = others.keys() & JobOptions.model_fields.keys()
        if not of_a_run:
            return cls.parse(values | dict(overrides))
        kept = _as_from_a_run({name: values[name] for name in values if name not in of_a_run}, overrides)
        options = cls.parse(kept | dict(overrides))
        _say_how_read(config, values.keys() - kept.keys() - overrides.keys(), overrides)
        return options

    @property
    def model_title(self) -> str:
        return f"{self.model} and {self.adapter}" if self.adapter else self.model

    @property
    def sampling(self) -> SamplingOptions:
        names = SamplingOptions.model_fields.keys() & self.model_fields_set
        return SamplingOptions.parse({name: getattr(self, name) for name in names})

    def for_job(self, **settings: object) -> JobOptions:
        """Return the options of the job that holds the model. It reads prompts as SFT reads conversations."""
        names = (self.model_fields_set & JobOptions.model_fields.keys()) - _NOT_FROM_A_RUN
        values = {name: getattr(self, name) for name in names} | {"task": "sft"} | settings
        job = _JobThatAnswers.parse(values, filter(self.is_lenient, names))
        if self._pending is None:
            return job
        if not job.data:
            return job.awaiting(replace(self._pending, folder=None, on_modelscope=False))
        return job.awaiting(self._pending)
