"""Out-of-memory errors, with the remedies that apply to one command, model and device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from clms_monai.errors import InputError
from clms_monai.runtime.devices import is_out_of_memory

LOWER_BATCH_SIZE = "lower batch_size"


def format_memory_advice(device: torch.device, remedies: Sequence[str]) -> str:
    """Return one sentence that lists `remedies`, followed by the remedy for `device`."""
    device_remedy = "set device=cpu" if device.type == "cuda" else "run with more free RAM"
    advice = ", or ".join([*remedies, device_remedy])
    return f"{advice[0].upper()}{advice[1:]}."


@contextmanager
def translate_out_of_memory(device: torch.device, remedies: Sequence[str] = ()) -> Iterator[None]:
    """Raise `InputError` with advice in place of an out-of-memory error.

    Args:
        device: the device of the computation.
        remedies: the parameter changes that reduce this computation's memory, as imperative phrases.
    """
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        # A MemoryError is always about host memory.
        exhausted_device = torch.device("cpu") if isinstance(error, MemoryError) else device
        raise InputError(f"Ran out of memory. {format_memory_advice(exhausted_device, remedies)}") from error
