"""Check a parallel layout, and switch on what it requires. A refusal names the nearest layout that works."""

from collections.abc import Iterator
from contextlib import suppress
from math import gcd, prod
from operator import le

from megatron_ext.models.cuts import stage_layers
from megatron_ext.models.spec import ModelSpec
from megatron_ext.options.job import JobOptions
from megatron_ext.options.layout import LayoutOptions
from megatron_ext.parallel.layout import Layout, divisors, nearest_divisors
from megatron_ext.util.errors import InputError


def _must_split_tokens(spec: ModelSpec, tp: int) -> bool:
    """Return True if a model needs sequence parallelism: TP does not split experts, so it must split tokens."""
    return tp > 1 and spec.decoder.experts > 0


def _replica_shapes(spec: ModelSpec, ranks: int) -> Iterator[tuple[int, int, int]]:
    """Yield each (TP, CP, PP) that the model and the ranks allow."""
    for tp in divisors(ranks):
        for cp in divisors(ranks // tp):
            with suppress(InputError):
                spec.check_tp(tp)
                spec.check_cp(tp, cp)
                yield from ((tp, cp, pp) for pp in divisors(ranks // (tp * cp)) if pp <= len(spec.units))


def legal_layouts(spec: ModelSpec, ranks: int) -> list[Layout]:
    """List the layouts of this model on these ranks, with nothing switched on that they do not need."""
    return [
        Layout(tp, pp, ranks // (tp * cp * pp), sequence_parallel=_must_split_tokens(spec, tp), cp=cp, ep=ep)
        for tp, cp, pp in _replica_shapes(spec, ranks)
        for ep in divisors(gcd(ranks // pp, spec.decoder.experts or 1))
    ]


def _check_ranks(options: LayoutOptions, spec: ModelSpec, ranks: int) -> None:
    if ranks % options.replica_ranks:
        asked = {"--tp": options.tp, "--cp": options.cp, "--pp": options.pp}
        # Advise the most ranks, and then the least CP, since TP and PP also split the weights.
        smaller = (sizes for sizes in _replica_shapes(spec, ranks) if all(map(le, sizes, asked.values())))
        nearest = max(smaller, key=lambda sizes: (prod(sizes), -sizes[1]))
        changes = [
            f"{flag} {size}" for (flag, old), size in zip(asked.items(), nearest, strict=True) if size != old
        ]
        given = " x ".join(f"{flag} {size}" for flag, size in asked.items() if flag != "--cp" or size > 1)
        raise InputError(
            f"{given} needs a multiple of {options.replica_ranks} ranks, not {ranks}; "
            f"use {' '.join(changes)}, or --nproc {ranks + -ranks % options.fewest_ranks}"
        )
    stage = ranks // options.pp
    if stage % options.ep:
        raise InputError(
            f"--ep {options.ep} must divide the ranks of a pipeline stage, and TP x CP x DP is {stage}; use --ep "
            f"{nearest_divisors(gcd(stage, spec.decoder.experts), options.ep)}, "
            f"or --nproc {ranks + -ranks % options.fewest_ranks}"
        )


def check_layout(options: JobOptions, spec: ModelSpec, ranks: int) -> Layout:
    """Return the layout that the options ask for, or refuse it if the model, ranks or batch rule it out."""
    spec.check_tp(options.tp)
    spec.check_cp(options.tp, options.cp)
    spec.check_ep(options.ep)
    if options.fp8:
        spec.check_fp8(options.tp)
    if not spec.decoder.experts:
        options.refuse_changed("balance_loss", because="on a model without experts")
    _check_ranks(options, spec, ranks)
    layout = Layout(
        tp=options.tp,
        pp=options.pp,
        dp=ranks // options.replica_ranks,
        virtual_stages=options.virtual_stages,
        sequence_parallel=options.sequence_parallel or _must_split_tokens(spec, options.tp),
        cp=options.cp,
        ep=options.ep,
    )
    micro = options.micro_batch_size or 1
    batch = options.global_batch_size
    if options.trains and not options.global_batch_tokens and batch < layout.dp * micro:
        raise InputError(
            f"--global-batch-size {batch} cannot give each of {layout.dp} DP replicas a microbatch of {micro}; "
            f"raise it to {layout.dp * micro} or more, or lower --micro-batch-size or --nproc"
        )
    stage_layers([1.0] * len(spec.units), layout.stages, options.pipeline_cuts, spec.units)
    return layout
