"""Takes one rank through a job's phases under the tracer, with the code that a real rank runs."""

import gc
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch.distributed as dist

from megatron_ext.kernels import ops
from megatron_ext.objectives.base import GlobalBatch
from megatron_ext.parallel.groups import _start
from megatron_ext.parallel.launch.ranks import Rank
from megatron_ext.selfcheck.cases import cases_of
from megatron_ext.selfcheck.recurrent_cases import DELTA_RULE
from megatron_ext.training import engine as engine_module
from megatron_ext.training.engine import Engine
from megatron_ext.training.job import Job
from megatron_ext.training.planning.cards import card_of
from megatron_ext.training.tracing.device import TracedGpu, backend_for, stand_in_for_gpu
from megatron_ext.training.tracing.memory import Memory
from megatron_ext.training.tracing.operators import Tracer
from megatron_ext.training.tracing.result import Trace
from megatron_ext.training.tracing.work import Work


def trace_rank(job: Job, number: int, step: int, result: Path, _: Rank) -> None:
    card = card_of(job.hardware)
    job = replace(job, hardware=TracedGpu(card=card))
    memory = Memory()
    tracer = Tracer(memory, Work(card))
    groups = _start(dist.HashStore(), number, job.layout, job.hardware, 1)
    ops.backend = backend_for(card, job.options.kernels == "torch", DELTA_RULE in cases_of(job.spec, None))
    stand_in_for_gpu(tracer)
    engine_module.load_initial = lambda *_: {}
    peaks = {}
    with tracer:
        engine = Engine(job, groups)
        engine.model.selective_recompute = job.sizing.selective_recompute
        gc.collect()
        resident = memory.device.live
        peaks["building"] = memory.device.take_peak()
        batch = replace(engine.batch, default_tokens=job.sizing.tokens)(
            job.data.train, job.schedule.indices(step)
        )
        work = tracer.work = Work(card)
        whole = GlobalBatch(batch.answer_lengths, np.zeros(batch.answer_lengths.shape), batch.undesirable)
        engine.differentiate(batch, whole, step)
        engine.optimizer.step(job.schedule.learning_rates(step), 1.0)
        peaks["step"] = memory.device.take_peak()
    tokens = [own.tokens.size for own in batch.microbatches]
    found = Trace(
        number,
        job.layout.place(number),
        ops.backend.description,
        peaks,
        {},
        resident,
        step,
        tokens,
        dict(work.operators),
        dict(work.collectives),
    )
    result.write_bytes(pickle.dumps(found))
