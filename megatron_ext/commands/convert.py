"""The `convert` command: read, write under a hidden name, check, and only then publish."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.checkpoint.containers.safetensors_files import write_safetensors
from megatron_ext.checkpoint.formats.description import describe
from megatron_ext.checkpoint.formats.detection import find_weights, open_weights
from megatron_ext.checkpoint.formats.mcore_arguments import flags_never_restored
from megatron_ext.checkpoint.formats.mcore_layout import CARRIED
from megatron_ext.checkpoint.formats.mcore_reading import McoreWeights
from megatron_ext.checkpoint.formats.mcore_writing import McoreWriter
from megatron_ext.checkpoint.logits import fused_logits, transformers_logits
from megatron_ext.checkpoint.tensors import DTYPES, TensorSource, row_ranges
from megatron_ext.families import read_model
from megatron_ext.models.spec import ModelSpec
from megatron_ext.models.weights import Part
from megatron_ext.options.convert import ConvertOptions
from megatron_ext.util import progress
from megatron_ext.util.allocator import release_freed_memory
from megatron_ext.util.errors import InputError, RunError
from megatron_ext.util.files import atomic, check_room, check_writable
from megatron_ext.util.hub import TRACKER, model_folder
from megatron_ext.util.vector_math import settle_vector_math

_LOGIT_TOLERANCE = 1e-3  # of the largest logit; fp32 rounding stays far below, a misplaced tensor far above


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote and checked."""

    folder: Path
    format: str
    tensors: int
    logit_error: float  # the largest difference between source and output, in fp32
    largest_logit: float

    def __str__(self) -> str:
        return (
            f"Wrote {self.folder} ({self.format}). All {self.tensors:,} tensors match the source.\n"
            f"Largest fp32 logit error: {self.logit_error:.1e}, among logits up to {self.largest_logit:.3g}. PASS"
        )


def _check_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and convert never overwrites; name a new or empty folder")
    if folder == Path.cwd() or os.path.ismount(folder):
        raise InputError(f"{folder} cannot be replaced by the finished output; name a new folder inside it")
    check_writable(folder.parent, str(folder))


def _description(options: ConvertOptions) -> Path:
    """The folder with the model's config and tokenizer."""
    if options.base_model:
        return model_folder(options.base_model, weights=False)
    folder = model_folder(options.source, weights=False)
    if (folder / "config.json").exists() or find_weights(folder)[0] == "hf":
        return folder
    root = folder.absolute().parent  # Megatron keeps them beside its iterations' folders
    if (root / TRACKER).exists() and (root / "config.json").exists():
        return root
    raise InputError(f"{folder} has no config.json; give the model that it was made from as --base-model")


def _write(
    options: ConvertOptions,
    spec: ModelSpec,
    source: TensorSource,
    dtypes: Mapping[str, torch.dtype],
    folder: Path,
    advance: Callable[[int], None],
) -> None:
    def write_unfused(names: list[str], stem: str) -> None:
        def tensors() -> Iterator[Tensor]:
            for name in names:
                release_freed_memory()
                yield source.read(name)
                advance(prod(source.shapes[name]))

        entries = [(Part(name, source.shapes[name]), dtypes[name]) for name in names]
        write_safetensors(folder, entries, tensors(), stem)

    if options.written_format == "hf":
        return write_unfused(list(dtypes), "model")
    writer = McoreWriter(spec, source, dtypes, options.tp or 1, options.pp or 1, advance)
    if options.written_format == "legacy":
        writer.legacy(folder, engine=options.names != "local")
    else:
        writer.torch_dist(folder)
    if carried := list(filter(spec.carries, dtypes)):
        write_unfused(carried, CARRIED)


def _check_tensors(
    spec: ModelSpec, source: TensorSource, dtypes: Mapping[str, torch.dtype], written: TensorSource
) -> None:
    with progress.track("Checking tensors", len(dtypes)) as advance:
        for name, dtype in dtypes.items():
            for span in row_ranges(source.shapes[name]):
                original = source.read(name, 0, *span)
                found = written.read(name, 0, *span)
                expected = original.to(dtype)
                if not expected.isfinite().all() and not spec.carries(name):
                    raise InputError(
                        f"{name} has values too large for {dtype}; choose another --dtype"
                        if original.isfinite().all()
                        else f"{name} holds NaN or infinity; convert a checkpoint from before the run diverged"
                    )
                bits = (t.to(found.dtype).reshape(-1).view(torch.uint8) for t in (expected, found))
                if not torch.equal(*bits):
                    raise RunError(f"{name} read back differently from its source, so nothing was written")
            release_freed_memory()
            advance(1)


def _check_logits(
    spec: ModelSpec, source: TensorSource, dtype: torch.dtype | None, written: TensorSource
) -> tuple[float, float]:
    """Transformers runs one side; the other runs as megatron-core would, if it is in that format."""
    progress.say("Comparing logits")
    settle_vector_math()
    if isinstance(source, McoreWeights) and not isinstance(written, McoreWeights):
        before = fused_logits(spec, source.parameters, dtype)
    else:
        before = transformers_logits(spec, source, dtype)
    if isinstance(written, McoreWeights):
        after = fused_logits(spec, written.parameters, None)
    else:
        after = transformers_logits(spec, written, None)
    error = float((before - after).abs().max())
    largest = float(before.abs().max())
    if not error <= _LOGIT_TOLERANCE * largest:
        raise RunError(
            f"FAIL: the fp32 logits differ by {error:.1e}, among logits up to {largest:.3g}, so nothing was written"
        )
    return error, largest


def _convert(options: ConvertOptions, destination: Path) -> Conversion:
    _check_destination(destination)
    description = _description(options)
    spec = read_model(description)
    spec.check_tp(options.tp or 1)
    if (options.pp or 1) > spec.decoder.layers:
        raise InputError(f"--pp {options.pp} is more than the model's {spec.decoder.layers} layers; lower it")
    origin = model_folder(options.source)
    kind, folder = find_weights(origin)
    # Again: the table follows the spelling of tensors that have only now arrived.
    spec = read_model(description)
    source = open_weights(origin, spec)
    cast = DTYPES.get(options.dtype or "")
    dtypes = {part.name: cast or source.read(part.name, 0, 0, 0).dtype for part in spec.parts}
    if whole_numbers := [name for name, dtype in dtypes.items() if not dtype.is_floating_point]:
        raise InputError(f"{origin}: {whole_numbers[0]} is stored as integers; use unquantized weights")
    kinds = set(dtypes.values())
    dtypes |= {name: source.read(name, 0, 0, 0).dtype for name in filter(spec.carries, source.shapes)}
    sizes = {name: prod(source.shapes[name]) for name in dtypes}
    check_room(destination, sum(size * dtypes[name].itemsize for name, size in sizes.items()))

    millions = spec.size / 1e6
    progress.say(f"Converting {folder} ({kind}, {millions:,.1f}M parameters) to {options.written_format}")
    if isinstance(source, McoreWeights) and source.padding:
        vocab_size = spec.decoder.vocab_size
        progress.say(f"Leaving out {source.padding:,} rows that pad the vocabulary of {vocab_size:,}")
    # The config is copied byte for byte, unless it names another dtype than the weights have, or is a run's.
    declared = spec.config.get("dtype") or spec.config.get("torch_dtype")
    misnamed = (declared or cast) and f"torch.{declared}" not in map(str, kinds)
    changed = next(iter(kinds)) if len(kinds) == 1 and (misnamed or kind == "training") else None
    with atomic(destination) as draft:
        draft.mkdir()
        describe(description, changed).write(draft)
        with progress.track("Writing parameters", sum(sizes.values())) as advance:
            _write(options, spec, source, dtypes, draft, advance)
        written = open_weights(draft, spec)
        _check_tensors(spec, source, dtypes, written)
        logits = _check_logits(spec, source, cast, written)
        _check_destination(destination)  # something may have appeared there meanwhile
    if options.to == "mcore":
        progress.say(flags_never_restored(spec))
    return Conversion(destination, options.written_format, len(dtypes), *logits)


def convert(
    source: str | Path, destination: str | Path, *, to: str | None = None, **options: object
) -> Conversion:
    """Rewrites a model in another format, on the CPU. Keywords are the command's flags.

    Raises `InputError` for bad input, and `RunError` if writing or checking fails. Either leaves no output.
    """
    given = {"source": source, "destination": destination, **options} | ({"to": to} if to else {})
    settings = ConvertOptions.parse(given)
    folder = settings.destination.expanduser().resolve()
    try:
        return _convert(settings, folder)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        raise RunError(f"could not convert to {folder}: {cause}. Nothing was written") from None
