"""Train on the negative log-likelihood of the targets, as SFT and pretraining do, or on DFT's rescaling of it."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.records.kinds import CONVERSATION, TEXT
from megatron_ext.data.samples import has_weights, target_weights
from megatron_ext.kernels.heads.fused import FusedHead
from megatron_ext.objectives.base import GlobalBatch, HeadResult, Objective, Targets
from megatron_ext.objectives.inputs import Arrays, Provider, Samples, ScoreSource
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.transfers import to_device

_LOSS_WEIGHTS = "loss_weights"


class _LossWeights(Provider):
    """This provider gives each target's loss weight, for the microbatches whose data has any."""

    def token_arrays(self, indices: Ints, samples: Samples) -> Arrays:
        if not any(map(has_weights, samples)):
            return {}
        return {_LOSS_WEIGHTS: np.concatenate([target_weights(sample) for sample in samples])}


def _weighted(scores: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
    return scores * arrays[_LOSS_WEIGHTS] if _LOSS_WEIGHTS in arrays else scores


class Likelihood(Objective):
    """A likelihood loss is minus the mean of the targets' scores: over the step's targets, or sample by sample.

    A loss weight multiplies a score, and leaves the divisor alone. A token of weight 0 is no target.
    """

    def providers(self, source: ScoreSource) -> list[Provider]:
        return [_LossWeights()]

    def token_scores(self, log_probs: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
        """Return what training maximises at each target, in plain PyTorch. Override it for another loss per token.

        The head calls this for one tile of targets at a time, so a score must depend on its own target alone.
        """
        if self.options.loss == "dft":
            log_probs = log_probs * log_probs.detach().exp()
        return _weighted(log_probs, arrays)

    def head_for(self, head: FusedHead, targets: Targets) -> FusedHead:
        """Return the head that scores these targets. A subclass may score something other than log-probs."""
        return head

    def _normalisers(self, slots: Ints, batch: GlobalBatch) -> NDArray[np.float64]:
        """Return each sample's factor in the step's mean loss, which is taken over all targets or sample by sample."""
        if self.options.loss_average == "sample":
            return 1 / (batch.lengths[slots, 0] * len(batch.lengths))
        return np.full(len(slots), 1 / batch.lengths.sum())

    def losses(self, answer_scores: Tensor, slots: Ints, batch: GlobalBatch) -> Tensor:
        return -answer_scores[:, 0] * to_device(self._normalisers(slots, batch), answer_scores.device)

    def sample_metrics(self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor) -> Arrays:
        """Return each sample's figures, with the mean over its own targets as its loss."""
        losses = -answer_scores[:, 0].numpy() / batch.lengths[:, 0]
        return super().sample_metrics(answer_scores, batch, hits) | {"loss": losses}

    def score(self, head: FusedHead, hidden: Tensor, targets: Targets) -> HeadResult:
        """Score targets for validation without DFT's factor, which would reward a probability near 0."""
        head = self.head_for(head, targets)
        return HeadResult(_weighted(head.log_probs(hidden, targets.ids), targets.arrays), head.hits())

    def train(
        self, head: FusedHead, hidden: Tensor, targets: Targets, batch: GlobalBatch, scale: Tensor
    ) -> HeadResult:
        normalisers = np.repeat(self._normalisers(targets.slots, batch), batch.lengths[targets.slots, 0])
        score_gradients = -scale * to_device(normalisers.astype(np.float32), hidden.device)

        def gradient(tile: slice, log_probs: Tensor) -> Tensor:
            arrays = {name: array[tile] for name, array in targets.arrays.items()}
            with torch.enable_grad():
                log_probs = log_probs.detach().requires_grad_()
                scores = self.token_scores(log_probs, arrays)
            if scores is log_probs:  # the plain loss needs no autograd
                return score_gradients[tile]
            return torch.autograd.grad(scores, log_probs, score_gradients[tile])[0]

        head = self.head_for(head, targets)
        log_probs, hidden_gradient = head.train_tokens(hidden, targets.ids, gradient)
        return HeadResult(self.token_scores(log_probs, targets.arrays), head.hits(), hidden_gradient)

    def plain_scores(self, logits: Tensor, ids: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
        return self.token_scores(super().plain_scores(logits, ids, arrays), arrays)


class SupervisedTuning(Likelihood):
    """SFT trains on the answers of conversations."""

    record_kind = CONVERSATION

    def metrics(
        self, answer_scores: Tensor, batch: GlobalBatch, hits: Tensor | None = None
    ) -> dict[str, float]:
        return super().metrics(answer_scores, batch, hits) | {"answer_length": float(batch.lengths.mean())}


class Pretraining(Likelihood):
    """Pretraining trains on windows of plain text."""

    record_kind = TEXT

    def check_run(self, options: JobOptions) -> None:
        options.refuse("reward", because="with --task pretrain, whose texts have no prompt to answer")
