"""One rank's share of a model: its stages, and each parameter bound to its row of the weight table."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from torch import nn

from megatron_ext.data.batch.microbatch import Microbatch
from megatron_ext.data.media.modalities import Tower
from megatron_ext.models.lora import Adapter
from megatron_ext.models.lora_spec import LoraSpec, trained_weights
from megatron_ext.models.spec import EMBEDDING, HEAD, ModelSpec
from megatron_ext.models.stage import PrecisionSettings, Stage, text_shape, transformer_config
from megatron_ext.models.weights import Slice, Weight
from megatron_ext.options.job import Component
from megatron_ext.parallel.groups import Groups


@dataclass(frozen=True, eq=False)
class Binding:
    weight: Weight
    parameter: nn.Parameter
    slices: list[Slice]
    primary: bool  # False for a copy: of a weight that TP does not split, or of a tied embedding


class Model:
    """Built with uninitialised weights; `checkpoint.transfer.load` fills them."""

    def __init__(
        self,
        spec: ModelSpec,
        groups: Groups,
        stage_layers: Sequence[range],
        precision: PrecisionSettings,
        lora: LoraSpec | None = None,
        frozen: Collection[Component] = (),
    ) -> None:
        """`stage_layers` are ranges of `spec.units`."""
        self.stage_layers = stage_layers
        self.spec = spec
        self.groups = groups
        self.lora = lora
        self.dtype = precision.dtype
        self.config = transformer_config(spec.decoder, groups, precision)
        self.token_multiple = precision.token_multiple(groups.layout)
        indices = range(groups.pp.rank(), groups.layout.stages, groups.layout.pp)
        self.stages = [
            Stage(self.config, spec, groups, index, stage_layers[index], self.token_multiple).to(
                groups.device
            )
            for index in indices
        ]
        self.table = spec.weights + (tuple(lora.weights(spec)) if lora else ())
        self.adapters: dict[str, Adapter] = {}  # by the name of the weight that each adapts
        if lora:
            self._adapt(lora)
        self.bindings = self._bind()
        self.trained_weights = trained_weights(spec, lora, frozen)  # of the whole model, not just this rank's
        names = {weight.name for weight in self.trained_weights}
        for binding in self.bindings:
            binding.parameter.requires_grad_(binding.weight.name in names)
        for stage, index in zip(self.stages, indices, strict=True):
            earlier = (w for w in self.trained_weights if spec.unit_of(w) < stage_layers[index].start)
            stage.trained_upstream = {weight.name.partition(".")[0] for weight in earlier}

    @property
    def trained(self) -> list[Binding]:
        return [binding for binding in self.bindings if binding.parameter.requires_grad]

    @property
    def stems(self) -> set[Tower]:
        """The towers that start on this rank, which alone needs their pixels or spectrograms."""
        return {
            tower.spec.name for stage in self.stages for tower in stage.towers if tower.layer_range.start == 0
        }

    @contextmanager
    def skipping_zero_adapters(self) -> Iterator[None]:
        """For scoring a starting model, to which a new adapter adds nothing."""
        for adapter in self.adapters.values():
            adapter.skipped = adapter.is_zero()
        try:
            yield
        finally:
            for adapter in self.adapters.values():
                adapter.skipped = False

    def boundary_shape(self, batch: Microbatch, stage: int) -> tuple[int, int, int]:
        """Of the tensor that enters `stage`."""
        shape = text_shape(batch, self.spec.decoder, self.groups.layout)
        unit = self.spec.units[self.stage_layers[stage].start]
        for tower in self.spec.towers:
            if tower.name == unit.stack and unit.layer > 0 and tower.name in batch.towers:
                return prod(shape) + len(batch.towers[tower.name].identities) * tower.hidden, 1, 1
        return shape

    def _bind(self) -> list[Binding]:
        table = {weight.name: weight for weight in self.table}
        tp = self.groups.tp
        bindings = []
        for stage in self.stages:
            for name, parameter in stage.named_weights().items():
                tied_copy = name == HEAD and self.spec.decoder.tied
                weight = table[EMBEDDING if tied_copy else name]
                assert parameter.shape == weight.local_shape(tp.size()), name
                primary = not tied_copy and (weight.axis is not None or tp.rank() == 0)
                bindings.append(Binding(weight, parameter, weight.slices(tp.rank(), tp.size()), primary))
        return bindings

    def _adapt(self, lora: LoraSpec) -> None:
        owners = {
            p: module for stage in self.stages for module in stage.modules() for p in module.parameters(False)
        }
        for binding in self._bind():
            weight = binding.weight
            base = binding.parameter
            if lora.adapted(weight):
                layer = owners[base]
                layer.adapter = self.adapters[weight.name] = Adapter(lora, weight, base, self.groups.tp)
