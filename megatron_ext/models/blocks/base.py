"""Define what a decoder layer is made of, and all that the rest of the package may ask about it.

The launcher reads specs, so a sublayer imports torch and megatron-core only in the methods that need them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from megatron_ext.models.weights import SublayerKind, Weight, whole_weight

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from megatron_ext.data.batch.microbatch import Microbatch
    from megatron_ext.kernels.cache import Filling, Step
    from megatron_ext.models.experts.routing import RoutedTokens
    from megatron_ext.models.placeholders import Placeholders
    from megatron_ext.parallel.groups import Groups
    from megatron_ext.parallel.layout import Layout
    from megatron_ext.parallel.mcore import TransformerConfig

# megatron-core's names for a layer's two modules, and for the norm before each
NORMS = {"self_attention": "input_layernorm.weight", "mlp": "pre_mlp_layernorm.weight"}
OUTPUT_NORMS = {"self_attention": "attention_output_norm.weight", "mlp": "mlp_output_norm.weight"}
SUBLAYER_KINDS: dict[str, SublayerKind] = {"self_attention": "mixer", "mlp": "feed_forward"}
Read = Callable[[str], "Tensor"]  # a whole fp32 parameter, by megatron-core's name for it within a sublayer


class DeepStack(NamedTuple):
    """A DeepStack plan says where a stage adds features from inside the vision tower to the decoder's stream."""

    placeholders: Placeholders
    layers: list[int]  # to whose outputs, in the order of the features


class TreeSizes(NamedTuple):
    """Tree sizes count the extra tensor elements that a mixer needs on one rank when conversations share prefixes."""

    key_row: float = 0.0  # live in backward, for each row of keys that one call attends to
    branch: float = 0.0  # saved for each conversation
    fork: float = 0.0  # saved for each place where branches leave a trunk, but the last


class CacheShape(NamedTuple):
    """A cache shape describes one tensor that a mixer keeps in generation."""

    sizes: tuple[int, ...]
    is_fp32: bool = False  # and not in the weights' dtype


class CacheSize(NamedTuple):
    """A cache size gives the room that each mixer's cache has. Page 0 and slot 0 are for padding, and count too."""

    pages: int
    page_size: int
    slots: int


@dataclass(frozen=True)
class Context:
    """A context is the layers' data on a microbatch. It travels as `packed_seq_params`, which recomputation keeps."""

    prepared: Mapping[Sublayer, Any]  # what each mixer's `prepare` made of all its tokens
    dropout_keys: Tensor | None  # [S / CP, B]
    routed: RoutedTokens | None  # for a model with experts
    # [this rank's tokens, B, 1], for Partial LoRA: 1 at an image's tokens, else 0
    is_image: Tensor | None = None
    deepstack: DeepStack | None = None
    # On the last stage: `Microbatch.sources`, padded like a sequence, and the context of those tokens alone.
    sources: Tensor | None = None
    of_sources: Context | None = None
    # Whether backward computes the outputs of norms and activations again, so that linear layers need not keep them.
    selective_recompute: bool = False
    # In generation: each mixer's tensors by its module, and how a pass of prompts fills them or a step reads them.
    caches: Mapping[nn.Module, Sequence[Tensor]] = field(default_factory=dict)
    filling: Filling | None = None
    step: Step | None = None

    def project(self, linear: Any, x: Tensor) -> Tensor:
        """Run one of the decoder's linear layers, with its LoRA adapter and any Partial LoRA term."""
        y = linear.project(x, self.dropout_keys)
        partial = getattr(linear, "partial", None)
        return y if partial is None else partial(y, x, self.is_image)

    def recomputing(
        self, y: Tensor, function: Callable[..., Tensor], *inputs: Tensor
    ) -> AbstractContextManager[None]:
        """Return a `with` block whose operators, under selective recomputation, do not keep `y` for backward.

        Backward computes `y` again as `function(*inputs)`.
        """
        from megatron_ext.kernels.recomputation import recomputing

        return recomputing(y, function, *inputs) if self.selective_recompute else nullcontext()


class Sublayer(ABC):
    """A sublayer is a kind of mixer or feed-forward, with its sizes. The layer adds the norm and the residual."""

    # In Transformer Engine's checkpoints: the linear layer that holds the norm, and modules with no weights
    # that still have extra state.
    norm_fused_into: ClassVar[str | None] = None
    weightless_modules: ClassVar[tuple[str, ...]] = ()
    # Whether a mixer's cache has an entry for each token, so that prompts can be filled from a prefix they share.
    keeps_each_token: ClassVar[bool] = True
    reads_image_tokens: ClassVar[bool] = False  # whether it needs `Context.is_image`

    @abstractmethod
    def weights(self) -> Iterator[Weight]:
        """Yield the sublayer's table entries, named within the sublayer, and for Hugging Face within the layer."""

    @property
    def expert_count(self) -> int:
        """Return the number of experts that the sublayer's router chooses among, or 0 if it is dense."""
        return 0

    @property
    def experts_per_token(self) -> int:
        return 0

    def ranks_per_token(self, layout: Layout) -> float:
        """Return how many EP ranks a token is sent to, on average."""
        return 0.0

    @cached_property
    def matmul_size(self) -> int:
        """Return the multiply-adds that one token does with the sublayer's weights."""
        linear = [weight for weight in self.weights() if weight.role == "linear"]
        return sum(w.size // w.experts * self.experts_per_token if w.experts else w.size for w in linear)

    def mixing_size(self, context: float) -> float:
        """Return the multiply-adds that one token does with other tokens, when `context` of them precede it."""
        return 0.0

    @abstractmethod
    def saved_size(self, layout: Layout) -> float:
        """Return the tensor elements per token that a rank saves for backward, apart from its linear layers' inputs.

        This and the other `*_size` methods count per token of the rank's CP share of the sequence.
        """

    def unfused_size(self, layout: Layout) -> float:
        """Return the elements that torch's unfused kernels keep for a token, beyond `saved_size`."""
        return 0.0

    def stacked_sizes(self, layout: Layout) -> tuple[float, float]:
        """Return the extra elements that a stacked (padded) batch saves: per token, and per query-key pair."""
        return 0.0, 0.0

    def recomputed_size(self, layout: Layout) -> float:
        """Return the part of `saved_size` that selective recomputation does not keep."""
        return 0.0

    def keeps_output_input(self, layout: Layout, selective: bool) -> bool:
        """Return True if the last linear layer, when trained, saves an input that `saved_size` does not count."""
        return True

    @abstractmethod
    def working_size(self, layout: Layout) -> float:
        """Return the peak number of temporary elements per token in backward, on top of `saved_size`."""

    def tree_sizes(self, layout: Layout) -> TreeSizes:
        """Return the extra tensor elements that a mixer needs for conversations that share a prefix."""
        return TreeSizes()

    @abstractmethod
    def split_sizes(self) -> dict[str, int]:
        """Return the sizes that TP must divide, each under the name that an error gives it."""

    def context_split_sizes(self) -> dict[str, int]:
        return {}

    @abstractmethod
    def config_fields(self) -> dict[str, int]:
        """Return the fields of megatron-core's `TransformerConfig` that the sublayer sets."""

    def megatron_arguments(self) -> dict[str, int]:
        """Return the sublayer's settings as Megatron-LM saves them with a checkpoint."""
        return self.config_fields()

    def kernel_cases(self) -> list[str]:
        """Return the names of the cases in `kernel_checks` that cover the sublayer's kernels."""
        return []

    def decoding_cases(self) -> list[str]:
        """Return the names of the cases in `kernel_checks` that cover a mixer's kernels in a step of generation."""
        return []

    def kernel_sizes(self, layout: Layout, rank: int) -> dict[str, int]:
        """Return the sizes at which one rank of `Groups.tp_cp` runs the sublayer's kernels, for `kernel_checks`."""
        return {}

    def prepare(self, batch: Microbatch, device: torch.device) -> object:
        """Make a mixer's indices and tables for a microbatch, once for all the layers that have this mixer."""
        return None

    def cache_shapes(self, layout: Layout, rank: int, size: CacheSize) -> list[CacheShape]:
        """Return the tensors that a mixer keeps in generation, on one rank of `Groups.tp_cp`."""
        return []

    def prepare_step(self, step: Step) -> object:
        """Make a mixer's tables for a step of generation, as `prepare` does for a microbatch."""
        return None

    @abstractmethod
    def build(self, config: TransformerConfig, groups: Groups, number: int) -> nn.Module:
        """Build the module that holds a rank's parameters in layer `number`. `config` already has `config_fields`."""

    @abstractmethod
    def forward(self, module: nn.Module, x: Tensor, context: Context) -> Tensor:
        """Return what the sublayer adds to the residual stream, given the normed stream x. Both are local [S, B, H]."""

    @abstractmethod
    def plain(self, read: Read, x: Tensor) -> Tensor:
        """Run the sublayer on one sequence [tokens, H] in plain PyTorch, so that `convert` can check its output."""


@dataclass(frozen=True)
class BlockSpec:
    """A block spec describes one pre-norm decoder layer, in which only the mixer looks across tokens."""

    mixer: Sublayer
    feed_forward: Sublayer
    # Hugging Face's names for the norms of the two sublayers' inputs, and of their outputs if those have any.
    input_norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    output_norms: tuple[str, str] | None = None

    @property
    def sublayers(self) -> dict[str, Sublayer]:
        """Return the mixer and the feed-forward under megatron-core's names for their modules."""
        return {"self_attention": self.mixer, "mlp": self.feed_forward}

    def weights(self, hidden: int) -> Iterator[Weight]:
        for place, (module, sublayer) in enumerate(self.sublayers.items()):
            yield whole_weight(NORMS[module], f"{self.input_norms[place]}.weight", hidden, role="norm")
            for weight in sublayer.weights():
                yield weight.under(f"{module}.", sublayer=SUBLAYER_KINDS[module])
            if self.output_norms:
                yield whole_weight(
                    OUTPUT_NORMS[module], f"{self.output_norms[place]}.weight", hidden, role="norm"
                )

    @property
    def matmul_size(self) -> int:
        return self.mixer.matmul_size + self.feed_forward.matmul_size
