"""Reading the largest-component steps that `nnUNetv2_find_best_configuration` selects."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy._core import multiarray

from clms_monai.errors import InputError
from clms_monai.interop.nnunet.results import read_results_json

FILTER_FUNCTION = "remove_all_but_largest_component_from_segmentation"
_DIRECTORY_PREFIX = "crossval_results_folds_"
_PICKLE_GLOBALS = {
    ("nnunetv2.postprocessing.remove_connected_components", FILTER_FUNCTION): FILTER_FUNCTION,
    ("numpy", "dtype"): np.dtype,
    ("numpy._core.multiarray", "scalar"): multiarray.scalar,
    ("numpy.core.multiarray", "scalar"): multiarray.scalar,
}


class _StepUnpickler(pickle.Unpickler):
    """Reads containers and NumPy scalars, and the filter function as its name. It imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _PICKLE_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not supported")
        return _PICKLE_GLOBALS[module, name]


def read_component_filters(directory: Path, folds: Sequence[str]) -> list[list[int]]:
    """Return, for each step in order, the mask values of whose union only the largest component is kept.

    Args:
        directory: a results directory. The steps are its own, those that were selected on `folds`, or else those that
            were selected on the most folds.
    """
    cross_validations = sorted(directory.glob(f"{_DIRECTORY_PREFIX}*"), key=lambda path: (-len(path.name), path.name))
    for candidate in [directory, directory / (_DIRECTORY_PREFIX + "_".join(folds)), *cross_validations]:
        for path in (candidate / "postprocessing.json", candidate / "postprocessing.pkl"):
            if path.is_file():
                return _read_steps(path)
    return []


def _read_steps(path: Path) -> list[list[int]]:
    content = read_results_json(path) if path.suffix == ".json" else None
    try:
        if content is None:
            names, arguments = _StepUnpickler(io.BytesIO(path.read_bytes())).load()
        else:
            names = content["postprocessing_fns"]
            arguments = content["postprocessing_kwargs"]
        return [_parse_step(*step) for step in zip(names, arguments, strict=True)]
    except (pickle.UnpicklingError, EOFError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path}: cannot be used as nnU-Net's post-processing: {error}.") from error


def _parse_step(name: str, arguments: dict[str, Any]) -> list[int]:
    if name != FILTER_FUNCTION:
        raise ValueError(f"the function {name} is not supported")
    if arguments.get("background_label", 0) != 0:
        raise ValueError(f"background_label={arguments['background_label']} is not supported")
    return sorted(_flatten_values(arguments["labels_or_regions"]))


def _flatten_values(labels: Any) -> set[int]:
    if isinstance(labels, list | tuple):
        return {value for item in labels for value in _flatten_values(item)}
    return {int(labels)}
