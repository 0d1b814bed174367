"""Run the ranks on which `check` generates with CUDA graphs, and compares every replay with the eager step."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path

from megatron_ext.engine.building import load_scorer
from megatron_ext.generation.graphs import GraphRecord
from megatron_ext.generation.sampler import Sampler
from megatron_ext.job.job import Job
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.parallel.groups import Groups, joined_groups
from megatron_ext.parallel.launch.ranks import Rank
from megatron_ext.training.kernel_choice import select_kernels
from megatron_ext.util.files import write_json

# The third prompt waits for the others' slots. So its steps have fewer rows, and two graphs share the pool.
_SAMPLING = SamplingOptions.parse({"answers": 2, "max_sequences": 4, "max_new_tokens": 6})
_PROMPTS = 3


def _generate(job: Job, groups: Groups) -> GraphRecord:
    select_kernels(job, groups)
    sampler = Sampler(load_scorer(job, job.policy, groups), _SAMPLING, job.options.seed, stop_ids=())
    sampler.graph_record.compares_every_replay = True
    deque(sampler.sample(job.data.train, range(_PROMPTS)), maxlen=0)  # whole samples serve as prompts
    return sampler.graph_record


def replays_rank(jobs: Mapping[str, Job], path: Path, rank: Rank) -> None:
    """Generate with jobs of one layout, and write what became of each one's graphs. Errors are text, as JSON needs."""
    first = next(iter(jobs.values()))
    with joined_groups(rank, first.layout, first.hardware, first.identity()) as groups:
        records = {name: _generate(job, groups) for name, job in jobs.items()}
        if rank.number == 0:
            write_json(path, {name: vars(r) | {"error": repr(r.error)} for name, r in records.items()})
