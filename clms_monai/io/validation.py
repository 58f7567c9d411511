"""Size limits for inputs, and helpers that build `InputError` messages."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from clms_monai.errors import InputError

MAX_VOXELS = 2**30
MAX_FILES = 1_000_000
MAX_MANIFEST_BYTES = 2**28


def validate_voxel_count(name: object, shape: Sequence[int]) -> None:
    """Raise `InputError` if the `shape` in the header of the file `name` is empty or exceeds `MAX_VOXELS`."""
    if min(shape) < 1:
        raise InputError(f"{name}: holds no voxels; its header says {format_shape(shape)}.")
    if math.prod(int(size) for size in shape) > MAX_VOXELS:
        raise InputError(
            f"{name}: too large. Its header says {format_shape(shape)} voxels, and the limit is {MAX_VOXELS:,}. "
            "If the header is right, crop the scan."
        )


def validate_manifest_size(name: object, byte_count: int) -> None:
    """Raise `InputError` if the `byte_count` of the manifest `name` exceeds `MAX_MANIFEST_BYTES`."""
    if byte_count > MAX_MANIFEST_BYTES:
        raise InputError(
            f"{name}: too large for a manifest: {byte_count:,} bytes; the limit is {MAX_MANIFEST_BYTES:,}."
        )


@contextmanager
def translate_decoder_errors(name: object, file_type: str) -> Iterator[None]:
    """Convert a decoder's exception to an `InputError` about the file `name`.

    Decoders raise exceptions of any type for malformed input.
    """
    try:
        yield
    except InputError, MemoryError:
        raise
    except PermissionError as error:
        raise InputError(f"{name}: no permission to read it.") from error
    except Exception as error:
        message = str(error).strip() or type(error).__name__
        cause = message.splitlines()[-1].strip()
        raise InputError(
            f"{name}: cannot be read as {file_type}; the file is damaged or incomplete ({cause})."
        ) from error


@contextmanager
def collect_problems(problems: list[str], case_id: str) -> Iterator[None]:
    """Suppress an `InputError`, and append its message to `problems` with `case_id` as a prefix."""
    try:
        yield
    except InputError as error:
        problems.append(f"case {case_id}: {error}")


def raise_problems(problems: Sequence[str]) -> None:
    """Raise one `InputError` that lists all `problems`, if there are any."""
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        raise InputError("\n- ".join([f"{len(problems)} problems with the data:", *problems]))


def format_shape(sizes: Iterable[float]) -> str:
    """Return `sizes` in the form `384 x 384 x 20`."""
    return " x ".join(f"{size:.6g}" for size in sizes)


def format_truncated_list(items: Iterable[object], max_count: int = 10) -> str:
    """Return the first `max_count` of `items` separated by commas, followed by the number of omitted items."""
    texts = [str(item) for item in items]
    prefix = ", ".join(texts[:max_count])
    if len(texts) <= max_count:
        return prefix
    return f"{prefix} and {len(texts) - max_count} more"
