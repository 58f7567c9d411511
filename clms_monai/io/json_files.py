"""Reading JSON files as Unicode, whatever the locale's encoding is."""

import json
from pathlib import Path
from typing import Any

from clms_monai.errors import InputError


def read_json(path: Path) -> Any:
    """Return the parsed content of `path`. Raises `InputError` if it is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: is not valid JSON ({error}).") from error


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the parsed content of `path`. Raises `InputError` unless it is a JSON object."""
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold a JSON object, got {type(content).__name__}.")
    return content
