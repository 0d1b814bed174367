"""Opens a model by its name: its folder, spec and weights, with any tokens added."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.checkpoint.formats.detection import open_weights
from megatron_ext.checkpoint.tensors import TensorSource
from megatron_ext.checkpoint.vocabulary import Additions, find_additions
from megatron_ext.data.tokenize.added_tokens import TokenEntry
from megatron_ext.families import read_model
from megatron_ext.models.spec import ModelSpec
from megatron_ext.util.digests import digest, files_digest
from megatron_ext.util.hub import model_folder
from megatron_ext.util.stamps import Stamps


@dataclass(frozen=True)
class OpenModel:
    """`spec` and `weights` include the additions, which the files in `folder` do not."""

    folder: Path
    spec: ModelSpec
    weights: TensorSource
    additions: Additions
    stamps: Stamps  # of the weights' files, from before any value was read

    def digest(self, adapter_files: Sequence[Path] = ()) -> str:
        content = files_digest([*self.weights.files, *adapter_files])
        return digest([self.spec.config, content, *self.additions.fingerprinted()])


def open_model(name: str, add: Sequence[TokenEntry] | Additions | None = None) -> OpenModel:
    """`name` is a folder or a hub name. `add` holds tokens, or what `find_additions` has found for this model."""
    folder = model_folder(name).absolute()
    stored = read_model(folder)
    weights = open_weights(folder, stored)
    stamps = Stamps(weights.files)
    additions = add if isinstance(add, Additions) else find_additions(folder, stored, add)
    spec = additions.resized(stored)
    return OpenModel(folder, spec, additions.with_rows(weights, spec), additions, stamps)
