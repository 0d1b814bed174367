"""One rank's share of a model: its stages, and each parameter bound to its row of the weight table."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from megatron_ext.data.microbatch import Microbatch
from megatron_ext.models.lora import Adapter
from megatron_ext.models.lora_spec import LoraSpec
from megatron_ext.models.spec import EMBEDDING, HEAD, ModelSpec
from megatron_ext.models.stage import Arithmetic, Stage, transformer_config
from megatron_ext.models.weights import Slice, Weight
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
        arithmetic: Arithmetic,
        lora: LoraSpec | None = None,
    ) -> None:
        self.spec, self.groups, self.lora, self.dtype = spec, groups, lora, arithmetic.dtype
        self.config = transformer_config(spec.decoder, groups, arithmetic)
        self.token_multiple = arithmetic.token_multiple(groups.layout)
        self.stages = [
            Stage(self.config, spec.decoder, groups, index, stage_layers[index], self.token_multiple).to(
                groups.device
            )
            for index in range(groups.pp.rank(), groups.layout.stages, groups.layout.pp)
        ]
        self.table = spec.weights + (tuple(lora.weights(spec)) if lora else ())
        self.adapters: dict[str, Adapter] = {}  # by the name of the weight that each adapts
        if lora:
            self._adapt(lora)
        self.bindings = self._bind()

    @property
    def trained(self) -> list[Binding]:
        return [binding for binding in self.bindings if binding.parameter.requires_grad]

    @property
    def trained_weights(self) -> list[Weight]:
        """Of the whole model, not just this rank's."""
        return self.lora.trained_weights(self.spec) if self.lora else list(self.spec.weights)

    def boundary_shape(self, batch: Microbatch, stage: int) -> tuple[int, int, int]:
        """Of the tensor that enters `stage`."""
        (rows, length), layout = batch.tokens.shape, self.groups.layout
        return length // (layout.tp if layout.sequence_parallel else 1), rows, self.spec.decoder.hidden

    def _bind(self) -> list[Binding]:
        table, tp = {weight.name: weight for weight in self.table}, self.groups.tp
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
            weight, base = binding.weight, binding.parameter
            base.requires_grad_(lora.trains_fully(weight, self.spec))
            if lora.adapted(weight):
                layer = owners[base]
                adapter = Adapter(
                    lora, weight, base, self.groups.tp, getattr(layer, "sequence_parallel", False)
                )
                layer.adapter = self.adapters[weight.name] = adapter
