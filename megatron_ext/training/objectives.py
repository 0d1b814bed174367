"""Losses, as functions of each answer's summed log-prob, normalised over the whole global batch."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from megatron_ext.data.batch.microbatch import Microbatch
from megatron_ext.data.media.modalities import Ints
from megatron_ext.kernels.device import to_device
from megatron_ext.kernels.head import FusedHead
from megatron_ext.options.job import JobOptions


@dataclass(frozen=True)
class Likelihood:
    """SFT and pretraining."""

    options: JobOptions
    lengths: Ints  # [samples, 1]

    def _weights(self) -> NDArray[np.float64]:
        if self.options.loss_average == "sample":
            return 1 / (self.lengths * len(self.lengths))
        return np.full(self.lengths.shape, 1 / self.lengths.sum())

    def train(
        self, head: FusedHead, hidden: Tensor, targets: Tensor, batch: Microbatch, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        weights = np.repeat(self._weights()[batch.slots, 0], batch.answer_lengths[:, 0]).astype(np.float32)
        return head.train_tokens(hidden, targets, -scale * to_device(weights, hidden.device))

    def metrics(self, sums: Tensor) -> dict[str, float]:
        return {"loss": float(-(sums.numpy() * self._weights()).sum())}


@dataclass(frozen=True)
class Preference:
    options: JobOptions
    lengths: Ints  # [pairs, 2]
    reference: NDArray[np.float64]  # [pairs, 2]; zero for an objective that has none

    @property
    def _per_token(self) -> bool:
        return self.options.loss in ("ipo", "simpo", "orpo")

    @property
    def _sft_weight(self) -> float:
        return self.options.sft_weight + (self.options.loss == "orpo")

    def _shares(self, sums: Tensor, lengths: Tensor, reference: Tensor) -> Tensor:
        """Each pair's part of the step's loss."""
        options = self.options
        beta = self.options.effective_beta
        scores = (sums - reference) / (lengths if self._per_token else 1)
        if options.loss == "orpo":
            scores = scores - torch.log(-torch.expm1(scores.clamp(max=-1e-9)))  # log odds
        gap = scores[:, 0] - scores[:, 1]
        if options.loss == "ipo":
            losses = (gap - 1 / (2 * beta)) ** 2
        elif options.loss == "hinge":
            losses = F.relu(1 - beta * gap)
        elif options.loss == "orpo":
            losses = -beta * F.logsigmoid(gap)
        else:
            logit = beta * gap - (options.simpo_margin if options.loss == "simpo" else 0)
            losses = -torch.lerp(F.logsigmoid(logit), F.logsigmoid(-logit), options.label_smoothing)
        return losses / len(self.lengths) - self._sft_weight * sums[:, 0] / int(self.lengths[:, 0].sum())

    def train(
        self, head: FusedHead, hidden: Tensor, targets: Tensor, batch: Microbatch, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        own = batch.answer_lengths
        lengths, reference = (to_device(array, hidden.device) for array in (own, self.reference[batch.slots]))

        def slopes(pairs: slice, sums: Tensor) -> Tensor:
            with torch.enable_grad():
                loss = self._shares(sums.requires_grad_(), lengths[pairs], reference[pairs]).sum()
            return torch.autograd.grad(loss, sums)[0] * scale

        # Without an SFT term the loss depends on one gap, so a pair's two slopes keep a known ratio.
        ratios = -own[:, 0] / own[:, 1] if self._per_token else -np.ones(len(own))
        return head.train_pairs(hidden, targets, own, slopes, None if self._sft_weight else ratios)

    def metrics(self, sums: Tensor) -> dict[str, float]:
        lengths = torch.from_numpy(self.lengths)
        reference = torch.from_numpy(self.reference)
        rewards = (
            self.options.effective_beta
            * (sums - reference)
            / (1 if self.options.needs_reference else lengths)
        )
        chosen, rejected = rewards.unbind(1)
        return {
            "loss": self._shares(sums, lengths, reference).sum().item(),
            "chosen_reward": chosen.mean().item(),
            "rejected_reward": rejected.mean().item(),
            "margin": (chosen - rejected).mean().item(),
            "accuracy": (chosen > rejected).double().mean().item(),
        }


Objective = Likelihood | Preference


def objective_for(
    options: JobOptions, lengths: Ints, reference: NDArray[np.float64] | None = None
) -> Objective:
    if options.task != "dpo":
        return Likelihood(options, lengths)
    return Preference(options, lengths, np.zeros(lengths.shape) if reference is None else reference)
