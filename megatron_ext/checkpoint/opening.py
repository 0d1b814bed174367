"""Opens a model by its name: its folder, spec and weights, with any tokens added."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from megatron_ext.checkpoint.formats.bases import Base, record_base
from megatron_ext.checkpoint.formats.detection import open_weights
from megatron_ext.checkpoint.tensors import TensorSource
from megatron_ext.checkpoint.vocabulary import Additions, find_additions
from megatron_ext.data.tokenize.added_tokens import TokenEntry
from megatron_ext.families import read_model
from megatron_ext.models.spec import ModelSpec
from megatron_ext.util.digests import digest, file_digests
from megatron_ext.util.hub import model_folder
from megatron_ext.util.stamps import Stamps


@dataclass(frozen=True)
class OpenModel:
    """`spec` and `weights` include the additions, which the files in `folder` do not."""

    name: str
    folder: Path
    spec: ModelSpec
    weights: TensorSource
    additions: Additions
    stamps: Stamps  # of the weights' files, from before any value was read

    @cached_property
    def _contents(self) -> list[str]:
        return file_digests(self.weights.files)

    def as_base(self) -> Base:
        return Base(record_base(self.name, self.folder, digest(self._contents)), self.spec, self.weights)

    def digest(self, adapter_files: Sequence[Path] = ()) -> str:
        content = digest([*self._contents, *(file_digests(adapter_files) if adapter_files else ())])
        return digest([self.spec.config, content, *self.additions.fingerprinted()])


def open_model(name: str, add: Sequence[TokenEntry] | Additions | None = None) -> OpenModel:
    """`name` is a folder or a hub name, of a model, a checkpoint or an adapter.

    `add` holds tokens, or what `find_additions` has found for this model.
    """
    folder = model_folder(name).absolute()
    stored = read_model(folder)
    weights = open_weights(folder, stored)
    stamps = Stamps(weights.files)
    additions = add if isinstance(add, Additions) else find_additions(folder, stored, add)
    spec = additions.resized(stored)
    return OpenModel(name, folder, spec, additions.with_rows(weights, spec), additions, stamps)
