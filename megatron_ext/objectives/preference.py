"""Train with DPO or one of its relatives: a mean of each pair's loss, and perhaps an SFT term."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.records.kinds import PAIR
from megatron_ext.objectives.base import AnswerObjective, GlobalBatch, by_side, pair_rewards, reward_metrics
from megatron_ext.objectives.inputs import (
    REFERENCE,
    Arrays,
    LogProbs,
    Provider,
    ScoreSource,
    reference_providers,
)
from megatron_ext.objectives.pair_losses import PAIR_LOSSES, PairLoss, Pairs
from megatron_ext.objectives.user_loss import UserLoss
from megatron_ext.options.loss import LOSSES_WITH_SFT_TERM, REFERENCE_FREE_LOSSES, LossOptions
from megatron_ext.util.errors import InputError


class Preference(AnswerObjective):
    """The preference objective averages the pair loss that `--loss` names over the step, and logs rewards."""

    record_kind = PAIR
    default_lr = 1e-6
    inherits_dropout = False  # dropout would pull the policy off its reference
    reference_metrics = ("loss", "chosen_reward", "rejected_reward", "margin", "accuracy")

    def __init__(self, options: LossOptions) -> None:
        super().__init__(options)
        choice = options.loss
        if isinstance(choice, str) and choice not in PAIR_LOSSES:
            raise InputError(
                f"--loss {choice} is for other tasks; with --task dpo, use one of {', '.join(PAIR_LOSSES)}"
            )
        self.loss = PAIR_LOSSES[choice] if isinstance(choice, str) else PairLoss(UserLoss(choice))
        if self.loss.needs_smoothing and not options.label_smoothing:
            raise InputError(f"--loss {choice} needs --label-smoothing above 0; its paper uses 0.001")
        self.beta = options.beta or self.loss.default_beta
        self.sft_weight = options.sft_weight + (1.0 if choice in LOSSES_WITH_SFT_TERM else 0.0)
        self.ranking_metrics += ("accuracy", "margin", "chosen_log_prob")
        if self.sft_weight:
            self.ranking_metrics += ("sft_loss",)
        self.needs_reference = choice not in REFERENCE_FREE_LOSSES
        self.only_through = None if self.sft_weight else self.loss.only_through
        self.head_buffers = 1 if self.only_through else 2
        if choice == "discopop":
            self.fixed_on_resume = ("discopop_tau",)
        if isinstance(self.loss.function, UserLoss):  # known by what it computes, not by its file
            self.loss_name = f"function {self.loss.function.check(self.beta)}"

    def providers(self, source: ScoreSource) -> list[Provider]:
        return reference_providers(source) if self.needs_reference else []

    def constants(self, slots: Ints, batch: GlobalBatch) -> NDArray[np.float64]:
        return np.hstack([batch.reference[slots], batch.lengths[slots]])

    def answer_losses(self, answer_scores: Tensor, constants: Tensor, batch: GlobalBatch) -> Tensor:
        pairs = Pairs.of(answer_scores, constants, self.beta)
        losses = self.loss.function(pairs, self.options) / len(batch.lengths)
        if self.sft_weight:
            losses = losses + self.sft_weight * self._sft_losses(pairs.chosen, pairs.chosen_length, batch)
        return losses

    def _sft_losses(self, chosen: Tensor, lengths: Tensor, batch: GlobalBatch) -> Tensor:
        """Return each pair's term of the auxiliary SFT loss, from its chosen answer's log-prob and length."""
        if self.options.loss_average == "sample":
            return -chosen / (lengths * len(batch.lengths))
        return -chosen / int(batch.lengths[:, 0].sum())

    def gradient_ratios(self, lengths: Ints) -> NDArray[np.float64] | None:
        if self.only_through is None:
            return None
        return -np.ones(len(lengths)) if self.only_through == "gap" else -lengths[:, 0] / lengths[:, 1]

    def _rewards(self, log_probs: LogProbs, batch: GlobalBatch) -> NDArray[np.float64]:
        if REFERENCE in batch.arrays:
            return self.beta * (log_probs - batch.reference)
        return self.beta * (log_probs / batch.lengths)

    def metrics(
        self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor | None = None
    ) -> dict[str, float]:
        log_probs = answer_scores.numpy()
        metrics = super().metrics(answer_scores, batch, hits) | reward_metrics(
            self._rewards(log_probs, batch)
        )
        for name, values in (("log_prob", log_probs), ("length", batch.lengths)):
            metrics[f"chosen_{name}"], metrics[f"rejected_{name}"] = values.mean(0).tolist()
        if self.sft_weight:  # the term is logged before its weight
            lengths = answer_scores.new_tensor(batch.lengths[:, 0])
            metrics["sft_loss"] = self._sft_losses(answer_scores[:, 0], lengths, batch).sum().item()
        return metrics

    def sample_metrics(self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor) -> Arrays:
        log_probs = answer_scores.numpy()
        return (
            super().sample_metrics(answer_scores, batch, hits)
            | pair_rewards(self._rewards(log_probs, batch))
            | by_side("log_prob", log_probs)
            | by_side("length", batch.lengths)
        )

    def resolved_options(self) -> dict[str, float | str]:
        return {"beta": self.beta}
