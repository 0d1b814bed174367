"""Define what training minimises. An objective is a file here, a line in `OBJECTIVES`, and a line in `TASKS`."""

from megatron_ext.objectives.base import Objective
from megatron_ext.objectives.distillation import Distillation
from megatron_ext.objectives.kto import KahnemanTversky
from megatron_ext.objectives.likelihood import Pretraining, SupervisedTuning
from megatron_ext.objectives.preference import Preference
from megatron_ext.objectives.reward import Reward
from megatron_ext.options.job import JobOptions

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": SupervisedTuning,
    "dpo": Preference,
    "pretrain": Pretraining,
    "kto": KahnemanTversky,
    "distill": Distillation,
    "reward": Reward,
}


def objective_for(options: JobOptions) -> Objective:
    """Build the objective of `--task`, and refuse the run's options that it rules out."""
    objective = OBJECTIVES[options.task](options)
    objective.check_run(options)
    return objective.for_data(options)
