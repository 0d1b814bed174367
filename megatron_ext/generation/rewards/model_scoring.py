"""Score answers with reward models, each loaded in its own layout for as long as it is needed."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from megatron_ext.data.prompts.rows import Answered
from megatron_ext.data.tokenize.tokenizer import Tokenizer
from megatron_ext.engine.building import load_scorer
from megatron_ext.engine.engine import Scorer
from megatron_ext.generation.rewards.model import SAMPLES_PER_RANK, Conversations, RewardModel
from megatron_ext.generation.rewards.model_inputs import RewardEncoder
from megatron_ext.job.job import Job
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import Groups, regrouped
from megatron_ext.parallel.together import together
from megatron_ext.scores.run_inputs import in_rank_zeros_layout
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError, RunError


class ModelScorer:
    """A model scorer holds at most one reward model at a time. All ranks call its methods together."""

    def __init__(self, job: Job, groups: Groups) -> None:
        self._job = job
        self._groups = groups
        self._encoders: dict[str, RewardEncoder] = {}
        self._loaded: dict[str, Scorer] = {}
        self._regrouping = ExitStack()
        self._is_keeping = False

    def _free(self) -> None:
        if self._loaded:
            self._loaded.clear()
            gc.collect()  # its modules refer to each other
            self._regrouping.close()
            self._groups.hardware.release_cached_memory()

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep the last model loaded until the outermost such block ends.

        Freeing is collective, so a failure of only this rank skips it.
        """
        if self._is_keeping:
            yield
            return
        self._is_keeping = True
        try:
            yield
        except status.AgreedStop:
            self._free()
            raise
        finally:
            self._is_keeping = False
        self._free()

    def _scorer(self, model: RewardModel, *, announces: bool) -> Scorer:
        if model.name not in self._loaded:
            self._free()
            groups = self._groups
            groups.hardware.release_cached_memory()
            plan = in_rank_zeros_layout(model.plan)
            if plan.layout != groups.layout:
                groups = self._regrouping.enter_context(regrouped(groups, plan.layout))
            if announces:
                progress.say(f"The reward model {model.name} scores at {plan.layout}")
            self._loaded[model.name] = load_scorer(replace(model, plan=plan).job(self._job), plan, groups)
        return self._loaded[model.name]

    def _conversations(
        self, model: RewardModel, answered: Sequence[Answered], tokenizer: Tokenizer
    ) -> Conversations:
        """Tokenize all the answers on each rank. A media file may be unreadable on only one."""
        found = []

        def tokenize() -> None:
            try:
                if model.name not in self._encoders:
                    self._encoders[model.name] = RewardEncoder(model.plan)
                found.append(model.conversations(answered, self._encoders[model.name], tokenizer))
            except InputError as error:  # the run has begun, so it fails and is not refused
                raise RunError(str(error)) from None

        together(tokenize)
        return found[0]

    def score(self, model: RewardModel, answered: Sequence[Answered], tokenizer: Tokenizer) -> list[float]:
        """Return a model's reward for each answer, in order. Call this within `keeping`."""
        is_first = model.name not in self._encoders
        dataset = self._conversations(model, answered, tokenizer)
        scorer = self._scorer(model, announces=is_first)
        size = SAMPLES_PER_RANK * self._groups.layout.ranks
        batches = np.split(np.arange(len(dataset)), range(size, len(dataset), size))
        values: list[float] = []
        for batch in scorer.batcher.each(dataset, batches):
            scores = scorer.score(batch, "rewards").answer_scores[:, 0]
            is_bad = ~scores.isfinite().numpy()
            if is_bad.any():
                raise status.AgreedStop(
                    f"the reward model {model.name} gives no finite reward for {batch.locate(is_bad)}; "
                    "check its weights"
                )
            values += scores.tolist()
        return values
