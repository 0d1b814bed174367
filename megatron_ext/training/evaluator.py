"""Do each rank's work of `evaluate`: score the data, with no gradient buffers and no optimizer."""

import math
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from megatron_ext.data.samples import Dataset
from megatron_ext.engine.building import load_scorer
from megatron_ext.engine.engine import Scorer
from megatron_ext.generation.judging import Judge, JudgedRow, judging
from megatron_ext.generation.preparing import GenerationPlan, JudgedPrompts
from megatron_ext.job.job import Job
from megatron_ext.objectives.inputs import REFERENCE, Arrays, Provider
from megatron_ext.options.metrics import without_entry
from megatron_ext.parallel import status
from megatron_ext.parallel.groups import joined_groups
from megatron_ext.parallel.launch.ranks import Rank
from megatron_ext.parallel.together import on_rank_zero
from megatron_ext.scores.reference import shared_folders
from megatron_ext.scores.run_inputs import RunInputs
from megatron_ext.training.kernel_choice import check_kernels, select_kernels
from megatron_ext.training.rows_file import RowsFile, Section
from megatron_ext.training.validation import DatasetScores, as_validation, score_dataset, summarise
from megatron_ext.util import progress
from megatron_ext.util.files import write_json


def _score(job: Job, scorer: Scorer, dataset: Dataset, providers: list[Provider]) -> DatasetScores:
    with progress.track("Evaluating", len(dataset)) as advance:
        scores = score_dataset(scorer, job.objective, dataset, providers, job.options, advance)
    if scores is None:
        raise status.AgreedInterruption("stopped by a signal")
    bad = np.flatnonzero(~scores.answer_scores.isfinite().all(1).numpy()).tolist()
    if bad:
        raise status.AgreedStop(
            f"the model gives no finite log-prob for {dataset.locate(bad[0])} ({len(bad):,} samples in all); "
            "check its weights, or use a wider --dtype"
        )
    if job.objective.needs_reference and not job.reference:  # the model is its own reference
        arrays = scores.batch.arrays | {REFERENCE: scores.answer_scores.numpy()}
        return replace(scores, batch=replace(scores.batch, arrays=arrays))
    return scores


def _with_rewards(
    scores: DatasetScores, judge: Judge, scorer: Scorer, rows: RowsFile | None, *, is_validation: bool
) -> DatasetScores:
    def keep(judged: list[JudgedRow]) -> None:
        on_rank_zero(lambda: rows.add_answers(is_validation, judged) if rows else None)

    generated = judge.figures(scorer, keep)
    if generated is None:
        raise status.AgreedInterruption("stopped by a signal")
    return replace(scores, generated=generated)


def _metrics(job: Job, scores: DatasetScores, held_out: DatasetScores | None) -> dict[str, float]:
    data = job.data
    if held_out is None:
        return summarise(job.objective, scores, data.sources)
    entries = data.sources
    if job.options.eval_split:  # those samples are part of --data too
        scores = DatasetScores.joined([scores, held_out])
        entries += data.held_out_sources
    validation = summarise(job.objective, held_out, data.held_out_sources)
    return summarise(job.objective, scores, entries) | as_validation(validation)


def _is_meaningful(job: Job, metric: str) -> bool:
    """Return False for a metric that needs a reference model, if the job has none."""
    if not job.objective.needs_reference or job.options.reference_model:
        return True
    return without_entry(metric.removeprefix("eval_")) not in job.objective.reference_metrics


def _write_rows(job: Job, rows: RowsFile, scores: DatasetScores, held_out: DatasetScores | None) -> None:
    def figures(of: DatasetScores) -> Arrays:
        found = job.objective.sample_metrics(of.answer_scores, of.batch, of.hits)
        return {name: values for name, values in found.items() if _is_meaningful(job, name)}

    data = job.data
    rows.sections.append(Section(False, data.sources, data.origins.train, figures(scores)))
    if held_out:
        rows.sections.append(Section(True, data.held_out_sources, data.origins.held_out, figures(held_out)))
    status.enter("writing rows")
    rows.write()


def _evaluate(
    job: Job, generation: GenerationPlan, scorer: Scorer, inputs: RunInputs, rows: RowsFile | None
) -> dict[str, float]:
    """Return the job's metrics, and write `rows`, which only rank 0 has."""

    def measure(
        dataset: Dataset, providers: list[Provider], judged: JudgedPrompts | None, *, is_validation: bool
    ) -> DatasetScores:
        scores = _score(job, scorer, dataset, providers)
        with judging(job, judged, scorer.groups) as judge:
            if judge:
                return _with_rewards(scores, judge, scorer, rows, is_validation=is_validation)
        return scores

    scores = measure(job.data.train, inputs.train, generation.train, is_validation=False)
    held_out = None
    if job.data.held_out is not None:
        held_out = measure(job.data.held_out, inputs.held_out, generation.held_out, is_validation=True)
    on_rank_zero(lambda: _write_rows(job, rows, scores, held_out) if rows else None)
    return {
        name: value
        for name, value in _metrics(job, scores, held_out).items()
        if _is_meaningful(job, name) and not math.isnan(value)  # a reward may have judged no answer
    }


def evaluate_rank(job: Job, generation: GenerationPlan, rows: Path | None, folder: Path, rank: Rank) -> None:
    """Score the job's data. Every rank writes the metrics to `folder`, since under torchrun each must return them."""
    identity = job.identity() | generation.identity() | {"rows": rows is not None}
    with joined_groups(rank, job.layout, job.hardware, identity, job.options.threads) as groups:
        select_kernels(job, groups)
        check_kernels(job, groups)
        inputs = RunInputs(job, groups, None, shared_folders(job.policy))
        inputs.score_second_model()
        inputs.score_starting_model(None)
        scorer = load_scorer(job, job.policy, groups)
        with TemporaryFile() as scratch:
            rows_file = None
            if rows and rank.number == 0:
                rows_file = RowsFile(rows, scratch, splits_entries=bool(job.options.eval_split))
            metrics = _evaluate(job, generation, scorer, inputs, rows_file)
        write_json(folder / f"{rank.number}.json", metrics)
