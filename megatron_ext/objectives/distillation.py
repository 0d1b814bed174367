"""Distil a teacher: minimise the forward KL from its top k tokens, and one bucket for the rest, at each target."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn.functional import cross_entropy

from megatron_ext.data.media.modalities import Ints
from megatron_ext.data.records.kinds import CONVERSATION
from megatron_ext.kernels.heads.fused import FusedHead, TokenGradients
from megatron_ext.kernels.heads.top_k import StudentHead, plain_buckets
from megatron_ext.objectives.base import Targets
from megatron_ext.objectives.inputs import Arrays, Provider, Samples, ScoreSource, TeacherRequest, TopK
from megatron_ext.objectives.likelihood import SupervisedTuning
from megatron_ext.options.loss import LossOptions
from megatron_ext.util.errors import InputError

_IDS = "teacher_ids"
_LOG_PROBS = "teacher_log_probs"


@dataclass(frozen=True)
class _TeacherScores(Provider):
    read: Callable[[Ints], TopK]

    def token_arrays(self, indices: Ints, samples: Samples) -> Arrays:
        teacher = self.read(indices)
        return {_IDS: teacher.ids, _LOG_PROBS: teacher.log_probs}


class _WithLikelihood(StudentHead):
    """This distillation head adds `sft_weight` times each target's log-prob, from a second pass at temperature 1."""

    def __init__(self, plain: FusedHead, options: LossOptions, ids: Tensor, log_probs: Tensor) -> None:
        super().__init__(plain, options.temperature, ids, log_probs)
        self.plain = plain
        self.sft_weight = options.sft_weight

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return super().log_probs(hidden, targets) + self.sft_weight * self.plain.log_probs(hidden, targets)

    def train_tokens(
        self, hidden: Tensor, targets: Tensor, gradient_of: TokenGradients
    ) -> tuple[Tensor, Tensor]:
        """Form the gradients of the KL term and then the SFT term. This needs a loss that is linear in their sum."""
        scores, kl_gradient = super().train_tokens(hidden, targets, gradient_of)
        log_probs, sft_gradient = self.plain.train_tokens(
            hidden, targets, lambda tile, values: self.sft_weight * gradient_of(tile, values)
        )
        return scores + self.sft_weight * log_probs, kl_gradient + sft_gradient


class Distillation(SupervisedTuning):
    """Distillation scores a target by minus its KL, and averages those scores as SFT averages log-probs."""

    record_kind = replace(CONVERSATION, asked_by="distill")
    fixed_on_resume = ("top_k", "temperature")
    teacher_request: TeacherRequest

    def __init__(self, options: LossOptions) -> None:
        super().__init__(options)
        if options.teacher is None:
            raise InputError("--task distill needs --teacher; name a model with the same tokenizer")
        if not options.temperature:
            raise InputError("--temperature 0 cannot divide the teacher's logits; give a number above 0")
        self.teacher_request = TeacherRequest(options.top_k, options.temperature)

    def providers(self, source: ScoreSource) -> list[Provider]:
        return [*super().providers(source), _TeacherScores(source.teacher_scores(self.teacher_request))]

    def head_for(self, head: FusedHead, targets: Targets) -> FusedHead:
        ids = targets.arrays[_IDS].long()
        if self.options.sft_weight:
            return _WithLikelihood(head, self.options, ids, targets.arrays[_LOG_PROBS])
        return StudentHead(head, self.options.temperature, ids, targets.arrays[_LOG_PROBS])

    def plain_scores(self, logits: Tensor, ids: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
        teacher = arrays[_LOG_PROBS]
        student = plain_buckets(logits / self.options.temperature, arrays[_IDS].long())
        divergence = (teacher.exp() * (teacher - student)).sum(1)
        sft_losses = self.options.sft_weight * cross_entropy(logits, ids, reduction="none")
        return self.token_scores(-divergence - sft_losses, arrays)
