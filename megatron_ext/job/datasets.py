"""Open a job's data as its model reads it."""

from dataclasses import dataclass, replace

import numpy as np

from megatron_ext.data.loading import TrainingData, prepare_data
from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.samples import Pair, Sample, longest_conversation
from megatron_ext.data.tokenize.model import TargetModel
from megatron_ext.data.tokenize.tokenizer import TokenizerUse
from megatron_ext.families import read_media_format
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.models.spec import ModelSpec
from megatron_ext.objectives.base import Objective
from megatron_ext.options.job import JobOptions
from megatron_ext.util.errors import InputError
from megatron_ext.util.stamps import Stamps


@dataclass(frozen=True)
class FullLength:
    """`FullLength` is the worst case of a dataset: every sample fills the limit, and all of it is trained."""

    length: int
    pairs: bool
    count: int
    vocab_size: int
    fingerprint: str = ""

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample | Pair:
        """Return a full-length dummy sample, with token ids of its own so that it shares no prefix with another."""
        trained = np.arange(self.length) > 0
        chosen = Sample(np.full(self.length, index % (self.vocab_size - 1)), trained)
        if not self.pairs:
            return chosen
        return Pair(chosen, Sample(chosen.ids + trained, trained), 1)

    @property
    def tokens(self) -> int:
        return 2 * self.length - 1 if self.pairs else self.length

    def lengths(self, indices: Ints) -> Ints:
        return np.full(len(indices), self.tokens)

    def locate(self, index: int) -> str:
        return f"sample {index}"


def _worst_case(objective: Objective, options: JobOptions, spec: ModelSpec) -> TrainingData:
    if not options.max_length:
        raise InputError("plan needs lengths; give --data, or --max-length for the worst case")
    is_pairs = objective.record_kind.answers > 1
    dataset = FullLength(options.max_length, is_pairs, options.global_batch_size, spec.decoder.vocab_size)
    if options.global_batch_tokens:
        dataset = replace(dataset, count=max(1, options.global_batch_tokens // dataset.tokens))
    # Nothing says that media are absent, so a job that trains only the encoders is not refused.
    summary = {"max_length": options.max_length, "cut": 0, "media_items": bool(spec.towers)}
    return TrainingData(dataset, None, (), TokenizerUse({}, {}, None, []), summary, Stamps())


def check_lengths(spec: ModelSpec, data: TrainingData, context: int | None = None) -> None:
    """Refuse a conversation that is longer than `context`, or than this model's attention is implemented for."""
    limit = min(filter(None, (spec.decoder.longest, context)), default=None)
    if limit is None:
        return
    fault = "is outside its context"
    if limit == spec.decoder.longest:
        fault = "uses dual chunk attention or dynamic RoPE, which are not implemented"
    for dataset in filter(None, (data.train, data.held_out)):
        for index in np.flatnonzero(dataset.lengths(np.arange(len(dataset))) > limit).tolist():
            length = longest_conversation(dataset[index])
            if length > limit:
                raise InputError(
                    f"{dataset.locate(index)} has {length:,} tokens, and beyond {limit:,} this model {fault}; "
                    f"use --max-length {limit}"
                )


def target_model(options: JobOptions, policy: ModelPlan) -> TargetModel:
    """Describe the policy to the code that reads data for it."""
    return TargetModel(
        policy.folder,
        read_media_format(policy.folder, options),
        policy.spec.decoder.vocab_size,
        options.chat_template,
        policy.adapter_folder,
        policy.additions.tokens,
        policy.rope_scaling.max_position_embeddings if policy.rope_scaling else None,
    )


def load_data(options: JobOptions, objective: Objective, policy: ModelPlan) -> TrainingData:
    """Open and check a job's data. Without `--data`, which only `plan` allows, the worst case stands in."""
    if options.data:
        model = target_model(options, policy)
        reading = objective.data_options(options)
        data = prepare_data(
            reading, objective.record_kind, model, options.seed, options.timeout
        ).for_every_epoch()
    else:
        data = _worst_case(objective, options, policy.spec)
    data = objective.view(data)
    check_lengths(policy.spec, data)
    return data
