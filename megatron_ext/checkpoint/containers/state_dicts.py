"""A state dict that `torch.save` wrote, read by slice. Nothing that its pickle names is run."""

from pathlib import Path

from torch import Tensor

from megatron_ext.checkpoint.containers.archives import read_archive, stored_tensor
from megatron_ext.util.errors import InputError


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} cannot be read as a state dict ({error}); download it again, or save it as safetensors"
    )


class StateDict:
    """A `TensorSource` over one file, such as `pytorch_model.bin`."""

    def __init__(self, path: Path) -> None:
        self.files = [path]
        try:
            found = {str(name): stored_tensor(value) for name, value in read_archive(path).items()}
        except Exception as error:  # a damaged zip or pickle can raise anything
            raise _unreadable(path, error) from None
        self._tensors = {name: tensor for name, tensor in found.items() if tensor}
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def read(self, name: str, axis: int = 0, start: int = 0, stop: int | None = None) -> Tensor:
        try:
            values = self._tensors[name].view()
        except (OSError, ValueError) as error:
            raise _unreadable(self.files[0], error) from None
        return values[(*[slice(None)] * axis, slice(start, stop))] if values.ndim else values
