"""The errors that users are shown without a traceback."""

from collections.abc import Sequence
from difflib import get_close_matches

from clms_monai.redaction import redact_text


class InputError(ValueError):
    """An input cannot be used. The message names the file or parameter, and the cause.

    Path components that contain a patient's name or birth date are redacted from the message.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_text(message))


class NotApplicableError(InputError):
    """A method does not support this model or this kind of data. The message gives the reason."""


class DivergedError(InputError):
    """A loss or a weight is no longer finite."""


def create_unknown_name_error(category: str, name: object, valid_names: Sequence[str]) -> InputError:
    """Return the error for a `name` that is not in `valid_names`, with the closest match as a suggestion."""
    matches = get_close_matches(str(name), valid_names, n=1, cutoff=0.5)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    return InputError(f"Unknown {category} {name!r}.{suggestion} Choose from {', '.join(valid_names)}.")
