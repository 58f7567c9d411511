"""Converting a network to TorchScript and ONNX, and verifying the results."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from clms_monai.error_messages import format_cause

TORCHSCRIPT_FILE = "model.ts"
ONNX_FILE = "model.onnx"
_ONNX_OPSET = 17
_RELATIVE_TOLERANCE = 1e-3  # relative to the largest logit, if that exceeds 1


class ConversionError(Exception):
    """A model cannot be written in a format, or the written files would give other results."""


@dataclass(frozen=True)
class ConvertedNetwork:
    """A verified conversion.

    Attributes:
        files: the content of `TORCHSCRIPT_FILE` and `ONNX_FILE`, by name.
        output_channels: the number of channels in the logits.
        max_difference: the largest measured difference between a file's logits and the network's.
        size_step: the step by which the input's rows and columns may grow, or None if its size is fixed.
    """

    files: dict[str, bytes]
    output_channels: int
    max_difference: float
    size_step: int | None


class _ConstantGroupCount(TorchFunctionMode):
    """ONNX needs a group norm's `num_groups` as a constant, and `Generator` takes it from its input's shape."""

    def __torch_function__(self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None) -> Any:
        if func is F.group_norm:
            args = (args[0], int(args[1]), *args[2:])
        return func(*args, **(kwargs or {}))


def serialize_checkpoint(checkpoint: Mapping[str, Any]) -> bytes:
    """Return the file that `torch.save` writes for `checkpoint`."""
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    return buffer.getvalue()


def convert_network(
    network: nn.Module, channels: int, size: Sequence[int], *, size_step: int | None = None
) -> ConvertedNetwork:
    """Convert `network`, which maps (B, `channels`, *`size`) to logits, for any batch size B.

    Args:
        network: the network, in evaluation mode, on the CPU and without gradients.
        channels: the number of input channels.
        size: the input's spatial size.
        size_step: for a 2D network, also accept inputs that are larger by multiples of this, if the network allows it.

    Raises:
        ConversionError: if tracing fails or the files disagree with `network`.
    """
    if size_step is not None:
        try:
            return _convert_and_verify(network, channels, size, size_step)
        except ConversionError:
            pass  # the network's graph depends on the input's size
    return _convert_and_verify(network, channels, size, None)


def _convert_and_verify(
    network: nn.Module, channels: int, size: Sequence[int], size_step: int | None
) -> ConvertedNetwork:
    traced_size = size if size_step is None else [size[0] + size_step, size[1] + 2 * size_step]
    inputs = [_generate_input(1, channels, size), _generate_input(3, channels, traced_size)]
    try:
        files = _trace_network(
            network, _generate_input(2, channels, traced_size), has_dynamic_size=size_step is not None
        )
        max_difference = _verify_files(files, network, inputs)
    except Exception as error:  # tracers and runtimes raise many error types
        raise ConversionError(format_cause(error)) from error
    return ConvertedNetwork(files, network(inputs[0]).shape[1], max_difference, size_step)


def _generate_input(batch_size: int, channels: int, size: Sequence[int]) -> Tensor:
    """Return a deterministic batch of coarse blocks and noise, in [-1, 1]."""
    generator = torch.Generator().manual_seed(batch_size)
    coarse_shape = [5] * len(size)
    blocks = F.interpolate(torch.rand(batch_size, channels, *coarse_shape, generator=generator), list(size))
    return 1.6 * blocks + 0.4 * torch.rand(blocks.shape, generator=generator) - 1


def _trace_network(network: nn.Module, example: Tensor, *, has_dynamic_size: bool) -> dict[str, bytes]:
    dynamic_axes = {0: "batch", 2: "rows", 3: "columns"} if has_dynamic_size else {0: "batch"}
    torchscript_buffer = io.BytesIO()
    onnx_buffer = io.BytesIO()
    # Tracers warn about every branch that may depend on the input. `_verify_files` tests other inputs.
    with warnings.catch_warnings(action="ignore"), _ConstantGroupCount():
        torch.jit.save(torch.jit.trace(network, example, check_trace=False), torchscript_buffer)
        torch.onnx.export(
            network,
            (example,),
            onnx_buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": dynamic_axes, "logits": dynamic_axes},
            opset_version=_ONNX_OPSET,
            dynamo=False,
        )
    return {TORCHSCRIPT_FILE: torchscript_buffer.getvalue(), ONNX_FILE: onnx_buffer.getvalue()}


def _verify_files(files: dict[str, bytes], network: nn.Module, inputs: Sequence[Tensor]) -> float:
    """Return the largest difference between the files' logits and the network's, if it is within the tolerance."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # fatal errors only
    session = onnxruntime.InferenceSession(files[ONNX_FILE], options, providers=["CPUExecutionProvider"])
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # TorchScript is deprecated
        script_module = torch.jit.load(io.BytesIO(files[TORCHSCRIPT_FILE]))
    runners: dict[str, Callable[[Tensor], Tensor]] = {
        TORCHSCRIPT_FILE: script_module,
        ONNX_FILE: lambda image: torch.from_numpy(session.run(None, {"image": image.numpy()})[0]),
    }
    differences = []
    for image in inputs:
        expected = network(image)
        tolerance = _RELATIVE_TOLERANCE * max(1.0, float(expected.abs().max()))
        for name, run in runners.items():
            actual = run(image)
            difference = float((actual - expected).abs().max()) if actual.shape == expected.shape else torch.inf
            if not difference <= tolerance:  # also true for NaN
                raise ConversionError(f"The logits of {name} differ from the model's by {difference:.2g}.")
            differences.append(difference)
    return max(differences)
