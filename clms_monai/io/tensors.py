"""Tensor files: written atomically, and loaded without executing code."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from clms_monai.errors import InputError
from clms_monai.io.writing import atomic_path


class _ErrorRecordingWriter(io.BufferedWriter):
    """Records the `OSError` of a failed write, such as a full disk, which `torch.save` replaces with its own error."""

    write_error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.write_error = error
            raise


def save_tensors(value: Any, path: Path) -> None:
    """Write `value` to `path` atomically, in the format of `torch.save`."""
    # Given a path, `torch.save` would store the temporary name inside the file.
    with atomic_path(path) as temporary_path, _ErrorRecordingWriter(io.FileIO(temporary_path, "w")) as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:
            raise (file.write_error or error) from None


def load_tensors(path: Path, advice: str) -> Any:
    """Load `path` onto the CPU. If it is missing or unreadable, raise an `InputError` that ends with `advice`."""
    if not path.is_file():
        raise InputError(f"{path}: is missing. {advice}")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a truncated archive raises errors of several types
        raise InputError(f"{path}: the file is incomplete or damaged, or holds more than weights. {advice}") from error


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a contiguous copy of the state dict of `module`, on the CPU."""
    return {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in module.state_dict().items()
    }
