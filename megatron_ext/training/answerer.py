"""Start each rank of `generate` and `chat`, which hold a model with no gradient buffers and no optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from megatron_ext.engine.building import load_scorer
from megatron_ext.generation.answering.output import Start
from megatron_ext.generation.answering.rank import answer_prompts
from megatron_ext.generation.answering.work import Work
from megatron_ext.generation.chatting.rank import answer_questions
from megatron_ext.generation.sampler import Sampler
from megatron_ext.job.job import Job
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.parallel.groups import Groups, joined_groups
from megatron_ext.parallel.launch.ranks import Rank
from megatron_ext.training.kernel_choice import check_kernels, select_kernels
from megatron_ext.util.files import JsonObject


@contextmanager
def _joined(job: Job, rank: Rank, settings: JsonObject) -> Iterator[Groups]:
    """Join the other ranks, which must have the same job and `settings`, and choose the kernels."""
    identity = job.identity() | settings
    with joined_groups(rank, job.layout, job.hardware, identity, job.options.threads) as groups:
        select_kernels(job, groups)
        check_kernels(job, groups, generates=True)
        yield groups


def generate_rank(work: Work, start: Start, rank: Rank) -> None:
    with _joined(work.job, rank, work.identity()) as groups:
        answer_prompts(work, start, groups)


def chat_rank(job: Job, sampling: SamplingOptions, terminal: Connection, rank: Rank) -> None:
    with _joined(job, rank, sampling.model_dump()) as groups:
        sampler = Sampler(load_scorer(job, job.policy, groups), sampling, job.options.seed, job.stop_ids)
        answer_questions(sampler, terminal, rank.store)
