"""The same steps in one process: the Transformers model, one sample at a time, plain PyTorch losses and AdamW.

Nothing here shares arithmetic with the trainer.
"""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.checkpoint.tensors import DTYPES, TensorSource
from megatron_ext.checkpoint.transformers_model import load_transformers
from megatron_ext.data.samples import Pair, Sample
from megatron_ext.options.job import JobOptions
from megatron_ext.training.job import Job
from megatron_ext.util.errors import InputError
from megatron_ext.verification.inputs import MediaInputs
from megatron_ext.verification.positions import misplaces_video, video_positions


def check_installed(options: JobOptions) -> None:
    if options.uses_lora and not find_spec("peft"):
        raise InputError("verifying LoRA compares with PEFT; run `pip install peft`")


def _with_peft(model: Any, job: Job) -> Any:
    from peft import LoraConfig, inject_adapter_in_model

    lora = job.lora
    assert lora is not None
    modules = [_path(job, part.module) for weight in job.spec.weights for part in lora.adapted(weight)]
    config = LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, use_rslora=lora.rank_stabilised, target_modules=modules
    )
    return inject_adapter_in_model(config, model)


@torch.no_grad()
def _start_adapters(model: Any, parameters: dict[str, Any], start: TensorSource, job: Job) -> None:
    """Puts PEFT's layers, and the modules that a stored adapter holds whole, at the trainer's starting values."""
    for name, parameter in parameters.items():
        if ".lora_" in name or (job.adapter and name in job.adapter.shapes):
            parameter.copy_(start.read(name))
    for layer in model.modules():
        if job.lora and job.lora.init == "pissa" and hasattr(layer, "base_layer"):
            layer.base_layer.weight -= layer.get_delta_weight("default")


def _path(job: Job, loaded_name: str) -> str:
    """Within the oracle, which is only the thinker of a whole Omni model."""
    name = job.spec.installed_name(loaded_name).removeprefix("thinker.")
    return re.sub(r"\.lora_[AB]\.", r"\g<0>default.", name)


def pair_loss(options: JobOptions, policy: Tensor, reference: Tensor, lengths: Tensor) -> Tensor:
    """One pair's loss as its paper states it. Each argument is (chosen, rejected)."""
    beta = options.effective_beta
    smoothing = options.label_smoothing
    (chosen, rejected) = policy - reference
    (mean_chosen, mean_rejected) = (policy - reference) / lengths
    if options.loss == "hinge":
        return torch.relu(1 - beta * (chosen - rejected))
    if options.loss == "ipo":
        return (mean_chosen - mean_rejected - 1 / (2 * beta)) ** 2
    if options.loss == "orpo":
        odds_chosen, odds_rejected = (p / (1 - p) for p in (mean_chosen.exp(), mean_rejected.exp()))
        return -beta * F.logsigmoid(torch.log(odds_chosen / odds_rejected))
    simpo = options.loss == "simpo"
    logit = (
        beta * (mean_chosen - mean_rejected) - options.simpo_margin if simpo else beta * (chosen - rejected)
    )
    return -(1 - smoothing) * F.logsigmoid(logit) - smoothing * F.logsigmoid(-logit)


class Oracle:
    def __init__(self, job: Job, start: TensorSource, steps: range, device: torch.device) -> None:
        self.job = job
        self.device = device
        options = job.options
        model = load_transformers(job.spec, job.weights, rounded_to=DTYPES[job.dtype])
        self.model = (_with_peft(model, job) if job.lora else model).to(device)
        self.media_inputs = MediaInputs(job.folder)
        self.corrected_positions = False
        parts = (part for weight in job.trained_weights for part in weight.parts)
        self.parameters = {
            part.name: self.model.get_parameter(_path(job, part.loaded_name)) for part in parts
        }
        trained = list(self.parameters.values())
        # Whatever Transformers or PEFT would train must train here too, unless the job says otherwise.
        assert job.spec.towers or set(trained) >= {p for p in self.model.parameters() if p.requires_grad}
        self.model.requires_grad_(False)
        for parameter in trained:
            parameter.requires_grad_()
        if job.lora:
            _start_adapters(self.model, self.parameters, start, job)
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": options.weight_decay},
            {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(
            groups, betas=(options.adam_beta1, options.adam_beta2), eps=options.adam_eps
        )
        used = {int(i) for step in steps for i in job.schedule.indices(step) if options.needs_reference}
        with torch.no_grad():
            self.reference = {index: self._pair_log_probs(job.data.train[index]) for index in used}

    def _log_prob(self, sample: Sample) -> Tensor:
        ids, labels = (torch.as_tensor(array, device=self.device) for array in (sample.ids, sample.labels))
        inputs = self.media_inputs(sample)
        if misplaces_video(inputs):
            inputs["position_ids"] = video_positions(self.model.config, inputs)
            self.corrected_positions = True
        logits = self.model(input_ids=ids[None], use_cache=False, **inputs).logits[0]
        return -F.cross_entropy(logits[:-1], labels[1:], reduction="none").double().sum()

    def _pair_log_probs(self, pair: Sample | Pair) -> Tensor:
        assert isinstance(pair, Pair)
        return torch.stack([self._log_prob(pair.chosen), self._log_prob(pair.rejected)])

    def _losses(self, step: int) -> Iterator[Tensor]:
        options = self.job.options
        batch = {int(index): self.job.data.train[int(index)] for index in self.job.schedule.indices(step)}
        tokens = sum(int((s.chosen if isinstance(s, Pair) else s).trained.sum()) for s in batch.values())
        for index, sample in batch.items():
            if isinstance(sample, Sample):
                by_sample = options.loss_average == "sample"
                yield -self._log_prob(sample) / (
                    len(batch) * int(sample.trained.sum()) if by_sample else tokens
                )
                continue
            policy = self._pair_log_probs(sample)
            lengths = policy.new_tensor([sample.chosen.trained.sum(), sample.rejected.trained.sum()])
            loss = pair_loss(options, policy, self.reference.get(index, torch.zeros_like(policy)), lengths)
            yield loss / len(batch) - (options.sft_weight + (options.loss == "orpo")) * policy[0] / tokens

    def differentiate(self, step: int) -> dict[str, float]:
        total = 0.0
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        for loss in self._losses(step):
            if loss.requires_grad:  # a text-only sample does not, behind a frozen decoder
                loss.backward()
            total += loss.item()
        squares = sum(p.grad.double().square().sum().item() for p in self.parameters.values())
        return {"loss": total, "gradient norm": squares**0.5}

    def update(self, step: int, gradient_norm: float) -> None:
        if clip := self.job.options.clip_grad:
            torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), clip, torch.tensor(gradient_norm))
        for group in self.adamw.param_groups:
            group["lr"] = self.job.schedule.lr(step)
        self.adamw.step()
