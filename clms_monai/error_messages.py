"""Composing the message of an `InputError` from another error."""

from collections.abc import Iterator
from contextlib import contextmanager

from clms_monai.errors import InputError

_MAX_CAUSE_LENGTH = 400


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Start the message of any `InputError` of the block with `subject`, such as a path or a parameter name."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error


def format_cause(error: BaseException) -> str:
    """Return a library's error message as one truncated line."""
    return " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
