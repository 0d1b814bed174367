"""Implement the `chat` command."""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from megatron_ext.data.loading import TrainingData
from megatron_ext.data.prompts.answers import AnswerParser
from megatron_ext.data.prompts.listed import PromptMaker
from megatron_ext.generation.chatting.conversation import Conversation
from megatron_ext.generation.chatting.terminal import Terminal
from megatron_ext.job.datasets import target_model
from megatron_ext.job.job import Job, prepare_job
from megatron_ext.job.model_plan import ModelPlan
from megatron_ext.job.prompt_format import with_runs_prompt_format
from megatron_ext.objectives.base import Objective
from megatron_ext.options.commands.chat import ChatOptions
from megatron_ext.options.generation import SamplingOptions
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.parallel.launch.rendezvous import refuse_unjoined_copies, torchrun_ranks
from megatron_ext.planning.cache import context_length
from megatron_ext.util import progress
from megatron_ext.util.files import JsonObject
from megatron_ext.util.stamps import Stamps

RANK_ENTRY = "megatron_ext.training.answerer:chat_rank"


def _greeting(options: JobOptions, _: Objective, policy: ModelPlan) -> TrainingData:
    """Return one short conversation as the job's data, which tries the template before the model is loaded."""
    model = target_model(options, policy)
    maker = PromptMaker(options, model, context_length(policy))
    prompts = maker.prompts([[{"role": "user", "content": "Hello"}]], name="message")
    stop_ids = tuple(maker.stop_ids)
    use = model.tokenizer_use(None, next(iter(stop_ids), None))
    summary = {"media_items": bool(policy.spec.towers)}
    return TrainingData(prompts, None, stop_ids, use, summary, Stamps(), media_format=model.media_format)


@dataclass
class _Chat:
    """A `_Chat` prepares the job, and then holds the conversation while the ranks run."""

    title: str
    options: JobOptions
    sampling: SamplingOptions
    to_ranks: Connection
    to_terminal: Connection

    def __post_init__(self) -> None:
        self.turns: list[JsonObject] = []

    def prepare(self) -> tuple[int, tuple[Job, SamplingOptions, Connection]]:
        self.job = job = prepare_job(with_runs_prompt_format(self.options), read_data=_greeting)
        progress.say(f"Loading {self.title} in {job.dtype} at {job.layout}")
        return job.layout.ranks, (job, self.sampling, self.to_terminal)

    def attend(self, check_ranks: Callable[[], None]) -> None:
        job = self.job
        model = target_model(job.options, job.policy)
        context = context_length(job.policy)
        conversation = Conversation(
            terminal=Terminal(),
            ranks=self.to_ranks,
            maker=PromptMaker(job.options, model, context),
            parser=AnswerParser(job.options, model, job.stop_ids),
            media_kinds=list(model.media_format.tokens) if model.media_format else [],
            context=context,
            max_new_tokens=self.sampling.max_new_tokens,
            check_ranks=check_ranks,
        )
        conversation.hold()
        self.turns = conversation.turns


def chat(config: str | Path | None = None, **options: object) -> list[JsonObject]:
    """Talk to a model, adapter or checkpoint through standard input and output, and return the conversation's turns.

    Keywords are the command's flags, over a YAML file.
    """
    settings = ChatOptions.load(config, options)
    job_options = settings.for_job()
    if not (job_options.nproc or torchrun_ranks()):  # further replicas would have nothing to answer
        job_options = job_options.changed(nproc=job_options.fewest_ranks)
    sampling = settings.sampling
    refuse_unjoined_copies("chat")
    to_ranks, to_terminal = Pipe()
    with to_ranks, to_terminal:
        session = _Chat(settings.model_title, job_options, sampling, to_ranks, to_terminal)
        run_ranks(RANK_ENTRY, session.prepare, job_options.timeout, job_options.tp, attend=session.attend)
    return session.turns
