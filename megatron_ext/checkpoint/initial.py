"""The weights that a run starts from: the base model's, and a new or stored adapter's."""

import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.checkpoint.formats.peft import AdapterSource
from megatron_ext.checkpoint.pissa import principal_factors
from megatron_ext.checkpoint.tensors import TensorSource
from megatron_ext.checkpoint.transfer import load
from megatron_ext.models.lora_spec import LoraSpec
from megatron_ext.models.model import Model
from megatron_ext.models.weights import Part
from megatron_ext.util import progress


def random_factors(part: Part, rank: int, seed: int) -> tuple[Tensor, Tensor]:
    """PEFT's distribution, drawn whole from the seed and the name, so that the layout cannot matter."""
    outputs, inputs = part.shape
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {part.name}".encode()))
    bound = inputs**-0.5
    return torch.empty(rank, inputs).uniform_(-bound, bound, generator=generator), torch.zeros(outputs, rank)


@torch.no_grad()
def _start_adapters(model: Model, lora: LoraSpec, base: TensorSource, seed: int) -> None:
    bindings = {binding.weight.name: binding for binding in model.bindings}
    for name in model.adapters:
        weight = bindings[name].weight
        for part in lora.adapted(weight):
            if lora.init == "pissa":
                a, b = principal_factors(base.read(part.name).to(model.groups.device), lora.rank, lora.scale)
                factors = a.contiguous(), b.contiguous()
                for factor in factors:  # copies must be bit-equal, even on unlike machines
                    for group in (bindings[name].shards, bindings[name].replicas):
                        dist.broadcast(factor, group=group, group_src=0)
            else:
                factors = random_factors(part, lora.rank, seed)
            for row, whole in zip(lora.factors(weight, part), factors, strict=True):
                for piece in bindings[row.name].slices:
                    own = whole.narrow(piece.axis, piece.start, piece.stop - piece.start)
                    piece.write(bindings[row.name].parameter, own)
            progress.tick()
        if lora.init == "pissa":
            residual = bindings[name].parameter
            residual.copy_(residual.float() - model.adapters[name].update())


def load_initial(
    model: Model, base: TensorSource, adapter: AdapterSource | None, seed: int
) -> dict[str, Tensor]:
    """Returns PiSSA's starting factors by weight name, which an export must subtract; otherwise nothing."""
    own = {weight.name for weight in model.spec.weights}
    load((binding for binding in model.bindings if binding.weight.name in own), base)
    if model.lora is None:
        return {}
    if adapter is not None:
        load(model.trained, adapter)
        return {}
    _start_adapters(model, model.lora, base, seed)
    factors = [b for b in model.bindings if b.weight.name not in own and model.lora.init == "pissa"]
    return {binding.weight.name: binding.parameter.detach().clone() for binding in factors}
