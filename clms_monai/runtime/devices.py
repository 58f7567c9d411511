"""Selection of the device, precision and memory format, and classification of device errors."""

import errno
import os
import re
from collections.abc import Iterator
from functools import cache

import torch
from torch import nn

from clms_monai.errors import InputError

_CUDA_ERROR_MEMORY_ALLOCATION = 2
_WINDOWS_MEMORY_ERRORS = (8, 14, 1455)  # ERROR_NOT_ENOUGH_MEMORY, ERROR_OUTOFMEMORY, ERROR_COMMITMENT_LIMIT

# These libraries raise a plain RuntimeError, so only the message identifies the cause.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "can't allocate memory|DefaultCPUAllocator: not enough memory"  # PyTorch on POSIX and on Windows
    "|std::bad_alloc|bad allocation"  # C++ on POSIX and on Windows
    "|Failed to allocate memory"  # ITK
    "|CUDA error: out of memory|ALLOC_FAILED"  # cuBLAS and cuDNN
)
_DEVICE_FAULT_PATTERN = re.compile(r"CUDA error|CUDNN_STATUS|CUBLAS_STATUS|\bNCCL\b|\bgloo\b")


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`, or by default CUDA if it is available. Raise `InputError` if it cannot be used.

    Under `torchrun`, `cuda` is the GPU of the local rank.
    """
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name).lower() == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    match = re.fullmatch(r"(cpu|cuda)(?::(0|[1-9][0-9]*))?", str(name).lower())
    if match is None:
        raise InputError(f"device: {name!r} is unknown. Choose cpu, cuda or cuda:N.")
    if match[1] == "cuda" and int(match[2] or 0) >= torch.cuda.device_count():
        raise InputError(f"device: {name} is not available to PyTorch. Set device to cpu.")
    device = torch.device(match[0])
    if device.type == "cuda":
        _validate_compute_capability(device)
    return device


def _validate_compute_capability(device: torch.device) -> None:
    """Reject a GPU that is older than every architecture that PyTorch was compiled for."""
    architectures = re.findall(r"(?:sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # ROCm has no compute capabilities
        return
    minimum = min((int(major), int(minor)) for major, minor in architectures)
    actual = torch.cuda.get_device_capability(device)
    if actual < minimum:
        raise InputError(
            f"device: the GPU {device} is too old for PyTorch {torch.__version__}: it has compute capability "
            f"{actual[0]}.{actual[1]}, and this build requires {minimum[0]}.{minimum[1]} or higher. Install a PyTorch "
            "build for an older CUDA version (https://pytorch.org/get-started/locally/), or set device to cpu."
        )


@cache
def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def autocast(device: torch.device) -> torch.autocast:
    """Return a context that computes in bfloat16 if `device` supports it natively, and otherwise in float32."""
    # Cached casts would become stale when weights change inside the context.
    return torch.autocast(device.type, torch.bfloat16, enabled=has_native_bfloat16(device), cache_enabled=False)


def full_precision(x: torch.Tensor) -> torch.autocast:
    """Return a context that disables `autocast` on the device of `x`."""
    return torch.autocast(x.device.type, enabled=False)


def get_autocast_dtype(x: torch.Tensor) -> torch.dtype:
    """Return the dtype in which a convolution of `x` would currently be computed."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def move_to_device[ModuleT: nn.Module](module: ModuleT, device: torch.device) -> ModuleT:
    """Move `module` to `device` in place, with channels-last weights in 2D convolutions and, on a CPU, in 3D ones."""
    for layer in module.to(device).modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        elif isinstance(layer, nn.Conv3d | nn.ConvTranspose3d) and layer.weight.is_cpu:
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last_3d)
    return module


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its explicit causes. MONAI wraps every error of a transform in a RuntimeError."""
    visited: list[BaseException] = []
    while error is not None and error not in visited:
        visited.append(error)
        yield error
        error = error.__cause__


def _is_allocation_error(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):  # NumPy raises a subclass of MemoryError
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or getattr(error, "winerror", None) in _WINDOWS_MEMORY_ERRORS
    if isinstance(error, torch.AcceleratorError) and hasattr(error, "error_code"):
        return error.error_code == _CUDA_ERROR_MEMORY_ALLOCATION
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def _is_backend_error(error: BaseException) -> bool:
    if isinstance(error, torch.AcceleratorError | torch.distributed.DistError):
        return True
    return isinstance(error, RuntimeError) and bool(_DEVICE_FAULT_PATTERN.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or its cause, is a failed allocation in RAM or GPU memory."""
    return any(_is_allocation_error(cause) for cause in _iterate_causes(error))


def is_device_fault(error: BaseException) -> bool:
    """Return whether `error` comes from memory, the GPU or process communication, so that a retry may succeed."""
    return is_out_of_memory(error) or any(_is_backend_error(cause) for cause in _iterate_causes(error))
