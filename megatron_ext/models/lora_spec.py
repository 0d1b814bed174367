"""Which weights LoRA adapts, and the table rows of the adapters themselves."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from megatron_ext.models.spec import EMBEDDING, ModelSpec
from megatron_ext.models.weights import Part, Weight
from megatron_ext.options.job import Component
from megatron_ext.util.errors import InputError

ALL_LINEAR = "all-linear"


def _matches(module: str, names: tuple[str, ...]) -> bool:
    """As in PEFT: a name matches a module's whole path or its end."""
    return any(module == name or module.endswith(f".{name}") for name in names)


@dataclass(frozen=True)
class LoraSpec:
    """The settings of a run's adapters, and so which rows of the weight table train."""

    rank: int
    alpha: float
    dropout: float = 0.0
    targets: tuple[str, ...] = (ALL_LINEAR,)
    rank_stabilised: bool = False
    init: Literal["default", "pissa"] = "default"
    also_train: tuple[str, ...] = ()  # trained in full: embed_tokens, lm_head, components or module paths
    components: tuple[Component, ...] = ("decoder",)  # in which `targets` are looked for

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rank_stabilised else self.rank)

    def adapted(self, weight: Weight) -> list[Part]:
        """The parts of `weight` that get an adapter."""
        if weight.role != "linear" or weight.component not in self.components:
            return []
        everything = ALL_LINEAR in self.targets
        return [part for part in weight.parts if everything or _matches(part.module, self.targets)]

    def trains_fully(self, weight: Weight, model: ModelSpec) -> bool:
        tied = weight.name == EMBEDDING and model.decoder.tied and "lm_head" in self.also_train
        named = weight.component in self.also_train or _matches(weight.parts[0].module, self.also_train)
        return tied or named

    def factors(self, weight: Weight, part: Part) -> tuple[Weight, Weight]:
        """A is [rank, in] and B is [out, rank]. TP splits the one that touches the base weight's split axis."""
        outputs, inputs = part.shape
        short = part.module.rpartition(".")[2]
        prefix = weight.name.removesuffix("weight") + "adapter"
        a = Part(f"{part.module}.lora_A.weight", (self.rank, inputs))
        b = Part(f"{part.module}.lora_B.weight", (outputs, self.rank))
        row = partial(Weight, placement=weight.placement)
        b_row = row(f"{prefix}.b.{short}", (b,), 0 if weight.axis == 0 else None)
        if weight.sections > 1:
            b_row = replace(b_row, groups=weight.groups, sections=weight.sections)
        return row(f"{prefix}.a.{short}", (a,), 1 if weight.axis == 1 else None), b_row

    def weights(self, model: ModelSpec) -> Iterator[Weight]:
        for weight in model.weights:
            for part in self.adapted(weight):
                yield from self.factors(weight, part)

    def trained_weights(self, model: ModelSpec) -> list[Weight]:
        """The table rows that train, which are those that an adapter file holds."""
        return [*self.weights(model), *(w for w in model.weights if self.trains_fully(w, model))]

    def check(self, model: ModelSpec) -> None:
        everywhere = replace(self, targets=(ALL_LINEAR,))
        linear = [part for weight in model.weights for part in everywhere.adapted(weight)]
        scope = f" of the {' or '.join(self.components)}" if model.towers else ""
        for target in self.targets:
            if target != ALL_LINEAR and not any(_matches(part.module, (target,)) for part in linear):
                known = ", ".join(dict.fromkeys(part.module.rpartition(".")[2] for part in linear))
                raise InputError(
                    f"LoRA target {target!r} matches no linear layer{scope}; use {ALL_LINEAR} or any of {known} "
                    "(--lora-also-train is for embed_tokens and lm_head)"
                )
        for component in self.components:
            if not any(self.adapted(weight) for weight in model.weights if weight.component == component):
                raise InputError(
                    f"no LoRA target is in the {component}; add one, or use --{component} frozen"
                )
        narrowest = min(min(part.shape) for weight in model.weights for part in self.adapted(weight))
        if self.init == "pissa" and self.rank > narrowest:
            raise InputError(
                f"--lora-rank {self.rank} is above the {narrowest} singular values of the narrowest target, "
                "which PiSSA starts from; lower it"
            )


def trained_weights(
    model: ModelSpec, lora: LoraSpec | None, frozen: Collection[Component] = ()
) -> list[Weight]:
    """The rows of the whole model that train, an adapter's included."""
    if lora:
        return lora.trained_weights(model)
    return [weight for weight in model.weights if weight.component not in frozen]
