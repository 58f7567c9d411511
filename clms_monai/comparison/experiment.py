"""The options of a comparison: an experiment file, and the options that override it."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints, field_validator

from clms_monai.config.options import AdaptOptions, CompareOptions, Options
from clms_monai.config.values import Text, UserPath, split_items
from clms_monai.errors import InputError, create_unknown_name_error
from clms_monai.io.cases import normalize_name

UNADAPTED = "unadapted"
DEFAULT_REFERENCE = "clms_plus"
# The options of `adapt` that `compare` sets for each run.
_RESERVED_OPTIONS = (
    *("model", "data", "site", "series", "output"),
    *("method", "seed", "report", "source_data", "source_site"),
)
_Name = Annotated[str, StringConstraints(pattern=r"\S")]


class Entry(Options):
    """A row of the table: a method, and the options of `adapt` that apply only to this row."""

    name: _Name
    method: _Name
    options: dict[str, Any] = {}

    @field_validator("options")
    @classmethod
    def _parse_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        parsed_options = dict(options)
        for name in options.keys() & AdaptOptions.model_fields.keys():
            parsed_options[name] = AdaptOptions.parse_value(name, options[name])
        return parsed_options


def _parse_entry(item: Any) -> Entry:
    if isinstance(item, Entry):
        return item
    fields = {"method": item} if isinstance(item, str) else item
    if not isinstance(fields, Mapping):
        raise ValueError('each item must be a name, or {"name": …, "method": …, "options": {…}}')
    entry = Entry.parse({"name": fields.get("method"), "method": fields.get("name"), **fields})
    if reserved_names := entry.options.keys() & _RESERVED_OPTIONS:
        raise ValueError(f"{entry.name} cannot set {min(reserved_names)!r}, which compare sets for each run")
    if normalize_name(entry.name) == UNADAPTED and entry != Entry(name=UNADAPTED, method=UNADAPTED):
        raise ValueError(f"the name {entry.name!r} is reserved for the model before adaptation")
    return entry


def _parse_entries(value: Any) -> list[Entry]:
    items = value if isinstance(value, list | tuple) else split_items(value)
    entries = [_parse_entry(item) for item in items]
    for name, count in Counter(normalize_name(entry.name) for entry in entries).items():
        if count > 1:
            raise ValueError(f'{name!r} is listed twice, and each entry must have its own "name"')
    return entries


class ExperimentOptions(CompareOptions):
    """The options of `compare` from one source. An entry may be an object, and `auxiliary` may differ by site."""

    output: UserPath | None = None  # type: ignore[assignment]
    methods: Annotated[list[Entry], BeforeValidator(_parse_entries)] = []  # type: ignore[assignment]
    auxiliary: dict[str, UserPath] | UserPath | None = Field(None, union_mode="left_to_right")  # type: ignore[assignment]

    @field_validator("seeds")
    @classmethod
    def _validate_seeds(cls, seeds: list[int]) -> list[int]:
        if not 0 < len(set(seeds)) == len(seeds):
            raise ValueError("must be distinct numbers")
        return seeds


class ExperimentFile(ExperimentOptions):
    """The content of an experiment file. `reference` names the row that the others are tested against."""

    description: Text = ""
    reference: Text = DEFAULT_REFERENCE


class Experiment(ExperimentFile):
    """The merged options. `optional_names` are those of the file, if the caller overrode its methods or sites."""

    model: UserPath
    data: UserPath
    output: UserPath
    optional_names: frozenset[str] = frozenset()


def read_experiment(options: Mapping[str, Any]) -> Experiment:
    """Validate the options of `compare`, and merge them over those of the file `options["experiment"]`."""
    overrides = ExperimentOptions.parse(options).get_given_values()
    file_values = _read_experiment_file(overrides.pop("experiment")) if "experiment" in overrides else {}
    values = file_values | overrides
    missing_names = [name for name in ("model", "data", "methods", "output") if not values.get(name)]
    if missing_names:
        raise InputError(f"compare needs {' and '.join(missing_names)}, as options or in an experiment file.")
    file_entries = {entry.name: entry for entry in file_values.get("methods", [])}
    entries = []
    for entry in values["methods"]:
        is_bare_name = entry.name == entry.method and not entry.options
        if entry.name != UNADAPTED:  # every table has this row
            entries.append(file_entries.get(entry.name, entry) if is_bare_name else entry)
    values["methods"] = entries
    if overrides.keys() & {"methods", "sites"}:
        values["optional_names"] = file_values.keys() - overrides.keys()
    return Experiment.parse(values)


def _read_experiment_file(path: Path) -> dict[str, Any]:
    """Return the values that the file sets, with its relative paths resolved against its directory."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=_create_unique_dict)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    except ValueError as error:
        raise InputError(f"{path}: is not valid JSON ({error}).") from error
    if not isinstance(content, dict):
        raise InputError(f'{path}: must hold one object, such as {{"methods": ["clms_plus"]}}.')
    if "experiment" in content:
        raise InputError(f"{path}: an experiment file cannot set 'experiment'.")
    try:
        experiment = ExperimentFile.parse(content)
        row_names = [UNADAPTED, *(entry.name for entry in experiment.methods)]
        if "reference" in experiment.model_fields_set and experiment.reference not in row_names:
            raise create_unknown_name_error("reference", experiment.reference, row_names)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return _resolve_paths(experiment.get_given_values(), path.parent)


def _create_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} occurs {count} times")
    return dict(pairs)


def _resolve_paths(value: Any, directory: Path) -> Any:
    match value:
        case Path():
            return directory / value
        case Entry():
            return value.model_copy(update={"options": _resolve_paths(value.options, directory)})
        case dict():
            return {key: _resolve_paths(item, directory) for key, item in value.items()}
        case list():
            return [_resolve_paths(item, directory) for item in value]
    return value
