"""The types of option values. Each accepts both command-line text and the corresponding Python value."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

MAX_NAME_COUNT = 254


def _parse_text(value: Any) -> str:
    """Return `value` as text. Under an ASCII locale, Python leaves an argument's UTF-8 bytes as surrogates."""
    return str(value).encode(errors="surrogateescape").decode(errors="surrogateescape")


def split_items(value: Any) -> list[str]:
    """Return the items of a list, or of comma-separated text such as `a, b`."""
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [_parse_text(item).strip() for item in items]


def _parse_path(value: Any) -> Path:
    if not str(value):
        raise ValueError("must be a path")
    return Path(str(value)).expanduser()


def _split_paths(value: Any) -> list[Any]:
    """Split each item at its commas, unless it is the path of an existing file or directory."""
    items = value if isinstance(value, list | tuple) else [value]
    paths = []
    for item in items:
        if _parse_path(item).exists():
            paths.append(item)
        else:
            paths.extend(str(item).split(","))
    return paths


def _parse_boolean_or_path(value: Any) -> bool | Path:
    try:
        return TypeAdapter(bool).validate_python(str(value))
    except ValidationError:
        return _parse_path(value)


def _validate_names(names: list[str]) -> list[str]:
    if not 0 < len(set(names)) == len(names) <= MAX_NAME_COUNT or not all(names):
        raise ValueError(f"must be 1 to {MAX_NAME_COUNT} different names, separated by commas")
    # MONAI would evaluate such a name when it reads the model directory's metadata.
    if any(name.startswith(("$", "@", "%")) for name in names):
        raise ValueError("must be names that do not start with $, @ or %")
    return names


def _parse_count_or_names(value: Any) -> int | list[str]:
    if str(value).strip().isdecimal():
        return int(value)
    return _validate_names(split_items(value))


# Scalars are parsed from their text, so that `steps=True` is rejected and NumPy scalars are accepted.
Text = Annotated[str, BeforeValidator(_parse_text)]
Boolean = Annotated[bool, BeforeValidator(str)]
Count = Annotated[int, Field(ge=1, lt=2**32), BeforeValidator(str)]
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(str)]
Port = Annotated[int, Field(ge=1, le=65535), BeforeValidator(str)]
SpatialDims = Annotated[int, Field(ge=2, le=3), BeforeValidator(str)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(str)]
UserPath = Annotated[Path, BeforeValidator(_parse_path)]
UserPaths = Annotated[list[UserPath], BeforeValidator(_split_paths)]
BooleanOrPath = Annotated[bool | Path, BeforeValidator(_parse_boolean_or_path)]
Names = Annotated[list[str], BeforeValidator(split_items), AfterValidator(_validate_names)]
CountOrNames = Annotated[int | list[str], BeforeValidator(_parse_count_or_names)]
Seeds = Annotated[list[Seed], BeforeValidator(split_items)]
Areas = Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], BeforeValidator(split_items)]
