"""The `evaluate` command."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_ext.data.read.stored_rows import with_rows_stored
from megatron_ext.families import read_model
from megatron_ext.objectives import objective_for
from megatron_ext.options.evaluate import EvaluateOptions
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.parallel.launch.rendezvous import refuse_unjoined_copies
from megatron_ext.training.job import Job, prepare_job
from megatron_ext.training.reference_model import with_reference
from megatron_ext.util import progress
from megatron_ext.util.files import read_json

RANK_ENTRY = "megatron_ext.training.evaluator:evaluate_rank"


def _prepare(options: EvaluateOptions, folder: Path) -> tuple[int, tuple[Job, Path]]:
    if objective_for(options).needs_reference and options.adapter and not options.reference_model:
        options = options.model_copy(update={"reference_model": options.model})
    job = with_reference(prepare_job(options))
    name = options.model + (f" with {options.adapter}" if options.adapter else "")
    against = f", against {options.reference_model}" if job.reference else ""
    progress.say(f"Evaluating {name} in {job.dtype} at {job.layout}{against}")
    if job.objective.needs_reference and not options.reference_model:
        progress.warn(
            "the model is its own reference, so every reward and margin is 0; give the model that its training "
            "started from as --reference-model"
        )
    if job.objective.is_classifier and not (options.adapter or read_model(job.folder).decoder.is_classifier):
        progress.warn(
            f"{options.model} is a language model, so its rewards come from a random head; give a reward model"
        )
    return job.layout.ranks, (job, folder)


def evaluate(config: str | Path | None = None, **options: object) -> dict[str, float]:
    """Scores `data` with a model, adapter or checkpoint. Takes the options of `train`, and trains nothing.

    Returns "loss" and the objective's other metrics. With several data entries, each adds "METRIC/NAME" keys.
    """
    settings = EvaluateOptions.load(config, with_rows_stored(options))
    refuse_unjoined_copies("evaluate")
    with TemporaryDirectory(prefix="megatron-ext-evaluate-") as scratch:
        folder = Path(scratch)
        run_ranks(RANK_ENTRY, partial(_prepare, settings, folder), settings.timeout, settings.tp)
        return read_json(next(folder.glob("*.json")))
