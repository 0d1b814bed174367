"""The `plan` command."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.data.read.stored_rows import with_rows_stored
from megatron_ext.data.samples import Dataset
from megatron_ext.models.lora_spec import trained_weights
from megatron_ext.objectives import objective_for
from megatron_ext.options.job import JobOptions
from megatron_ext.options.plan import PlanOptions
from megatron_ext.parallel.hardware import Cuda, Hardware, detect
from megatron_ext.training.adding_tokens import resolve_additions
from megatron_ext.training.datasets import FullLength, load_data
from megatron_ext.training.job import resolve_lora
from megatron_ext.training.layouts import check_layout
from megatron_ext.training.planning.search import USABLE, Estimate, search, train_flags
from megatron_ext.training.planning.workload import Workload
from megatron_ext.training.schedule import Schedule, check_own_rates, with_global_batch
from megatron_ext.training.starting_weights import check_quantized_are_frozen, check_weight_options, spec_for
from megatron_ext.util import progress
from megatron_ext.util.errors import InputError
from megatron_ext.util.hub import model_folder


@dataclass(frozen=True)
class Plan:
    """`str()` gives the table. `command` trains with the recommended layout, and is None if none fits."""

    estimates: tuple[Estimate, ...]  # those that fit come first, fastest first
    gpu_bytes: float
    command: str | None

    def _row(self, estimate: Estimate) -> dict[str, object]:
        share = estimate.recomputed_share
        sizes = estimate.memory.on_device | {"total": estimate.memory.total}
        if any(other.offload_optimizer for other in self.estimates):
            sizes["host"] = max(rank.host for rank in estimate.ranks)
        used = [
            axis for axis in ("cp", "ep") if any(getattr(other.layout, axis) > 1 for other in self.estimates)
        ]
        return {
            "TP": estimate.layout.tp,
            "PP": estimate.layout.pp,
            "DP": estimate.layout.dp,
            **{axis.upper(): getattr(estimate.layout, axis) for axis in used},
            "recompute": {0.0: "no", 1.0: "yes"}.get(share, f"{share:.0%}"),
            **{name: f"{size / 1e9:.1f}" for name, size in sizes.items()},
            "bubble": f"{estimate.bubble:.0%}",
            "fits": "yes" if estimate.fits(self.gpu_bytes) else "no",
        }

    def __str__(self) -> str:
        rows = list(map(self._row, self.estimates))
        header: dict[str, object] = {name: name for name in rows[0]}
        cells = [[f"{cell:>{max(len(name), 3)}}" for name, cell in row.items()] for row in [header, *rows]]
        title = f"GB on the fullest rank; a layout fits within {USABLE:.0%} of {self.gpu_bytes / 1e9:.0f} GB"
        ending = ["", f"Recommended: {self.estimates[0].layout}", self.command] if self.command else []
        return "\n".join([title, *map("  ".join, cells), *ending])


def read_workload(options: PlanOptions, hardware: Hardware) -> Workload:
    objective = objective_for(options)
    check_weight_options(options)
    folder = model_folder(options.model, weights=False)
    spec = spec_for(objective, folder)
    additions = resolve_additions(options, folder, spec)
    spec = additions.resized(spec)
    lora, _ = resolve_lora(options, spec, additions)
    dataset: Dataset
    if options.data:
        dataset = load_data(objective, options, spec, folder, additions).train
        Schedule(options, len(dataset)).check()
    elif options.max_length:
        dataset = FullLength(
            options.max_length,
            objective.record_kind.answers > 1,
            options.global_batch_size,
            spec.decoder.vocab_size,
        )
    else:
        raise InputError("plan needs lengths; give --data, or --max-length for the worst case")
    trained = trained_weights(spec, lora, options.components("frozen"))
    check_own_rates(options, spec, trained)
    check_quantized_are_frozen(options, trained)
    dtype = options.dtype or "bf16"
    return Workload(
        options, objective, spec, lora, trained, dataset, dtype, hardware, hardware.micro_batch_tokens
    )


def _command(options: PlanOptions, best: Estimate) -> str:
    given = options.model_dump(mode="json", include=options.model_fields_set & JobOptions.model_fields.keys())
    gpus = best.layout.ranks
    per_node = options.gpus_per_node
    required = {"task": options.task, "model": options.model, "data": "DATA", "output": "OUTPUT"}
    values = required | given | best.options
    if gpus <= per_node:
        return shlex.join(["megatron-ext", "train", *train_flags(values | {"nproc": gpus})])
    nodes = f"--nnodes {gpus // per_node} --nproc-per-node {per_node} "
    nodes += '--node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR"'
    return f"torchrun {nodes} -m megatron_ext train {shlex.join(train_flags(values | {'nproc': None}))}"


def _with_one_batch_size(options: PlanOptions, gpus: int) -> PlanOptions:
    """The size that `train` would give these very options, so that every layout listed trains the same."""
    if not options.gradient_accumulation:
        return options
    options = with_global_batch(options, gpus)
    progress.say("Every layout below keeps that size, so the command gives it as --global-batch-size")
    return options.model_copy(update={"gradient_accumulation": None})


def plan(config: str | Path | None = None, **options: object) -> Plan:
    """Lists a job's legal layouts on a cluster. Takes the options of `train`, and reads no weights."""
    settings = PlanOptions.load(config, with_rows_stored(options))
    here = detect()
    present = here.gpus()
    if not (gpus := settings.gpus or settings.nproc or present):
        raise InputError("this machine has no GPU; say how many the job will have with --gpus")
    if gpus > settings.gpus_per_node and gpus % settings.gpus_per_node:
        raise InputError(
            f"--gpus {gpus} does not fill nodes of {settings.gpus_per_node}; set --gpus-per-node"
        )
    own = here.total_bytes(here.device(0)) if present else 80e9
    gpu_bytes = settings.gpu_memory * 1e9 if settings.gpu_memory else own
    settings = _with_one_batch_size(settings, gpus)
    work = read_workload(settings, Cuda())
    found = search(work, gpus, settings.gpus_per_node, gpu_bytes, settings.model_fields_set)
    if not found:
        check_layout(settings, work.spec, gpus)  # the layout as given was among those refused; this says why
    found.sort(key=lambda estimate: estimate.rank(gpu_bytes))
    return Plan(tuple(found), gpu_bytes, _command(settings, found[0]) if found[0].fits(gpu_bytes) else None)
