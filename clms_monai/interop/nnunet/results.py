"""Finding the files of a results directory. Nothing here needs `nnunetv2`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clms_monai.errors import InputError
from clms_monai.io.json_files import read_json_object

_FOLD_DIRECTORY = re.compile(r"fold_(\d+|all)")
# In order of preference. nnU-Net 2.9 also prefers safetensors.
_CHECKPOINT_NAMES = [f"checkpoint_{stage}.{suffix}" for stage in ("final", "best") for suffix in ("safetensors", "pth")]


@dataclass(frozen=True)
class ResultsFiles:
    """A directory `<trainer>__<plans>__<configuration>`, and the checkpoint of each selected fold, by fold name."""

    directory: Path
    checkpoints: dict[str, Path]


def is_nnunet_results(path: Path) -> bool:
    """Return whether `path` is a results directory, a directory up to two levels above one, a fold or a checkpoint."""
    return _get_fold_directory(path) is not None or bool(_find_results_directories(path))


def find_results_files(path: Path, folds: Sequence[str] | None = None) -> ResultsFiles:
    """Return the files of the one model at `path`, for which `is_nnunet_results` is true.

    Args:
        folds: fold numbers, or `all`. The default is every numbered fold, or `all` if there is none.
    """
    if fold_directory := _get_fold_directory(path):
        fold = _get_fold_name(fold_directory)
        if folds and list(folds) != [fold]:
            raise InputError(f"{path}: is fold {fold} alone. For folds={','.join(folds)}, give the results directory.")
        checkpoint = path if path.is_file() else _find_checkpoint(fold_directory)
        return ResultsFiles(fold_directory.parent, {fold: checkpoint})
    directory, *other_directories = _find_results_directories(path)
    if other_directories:
        names = ", ".join(str(item.relative_to(path)) for item in [directory, *other_directories])
        raise InputError(f"{path}: holds several nnU-Net models. Give one of them: {names}.")
    available = {_get_fold_name(item): item for item in _list_fold_directories(directory)}
    selected = folds or [fold for fold in available if fold != "all"] or ["all"]
    if len(set(selected)) != len(selected):
        raise InputError(f"folds={','.join(selected)} names a fold more than once.")
    for fold in selected:
        if fold not in available:
            raise InputError(f"{directory}: has no checkpoint for fold {fold}. Its folds are {', '.join(available)}.")
    return ResultsFiles(directory, {fold: _find_checkpoint(available[fold]) for fold in sorted(selected)})


def read_results_json(path: Path) -> dict[str, Any]:
    """Return the content of one of the JSON files of a results directory."""
    if not path.is_file():
        raise InputError(f"{path}: is missing. Copy the whole nnU-Net results directory, with its JSON files.")
    return read_json_object(path)


def _get_fold_name(fold_directory: Path) -> str:
    return fold_directory.name.removeprefix("fold_")


def _is_fold_directory(path: Path) -> bool:
    return bool(_FOLD_DIRECTORY.fullmatch(path.name)) and any(path.glob("checkpoint_*"))


def _get_fold_directory(path: Path) -> Path | None:
    """Return the fold directory that `path` is, or whose checkpoint it is."""
    directory = path.absolute().parent if path.is_file() else path.resolve()
    return directory if _is_fold_directory(directory) else None


def _list_fold_directories(directory: Path) -> list[Path]:
    return sorted(filter(_is_fold_directory, directory.glob("fold_*")))


def _find_results_directories(path: Path) -> list[Path]:
    if _list_fold_directories(path):
        return [path]
    if (path / "configs").is_dir():  # a MONAI bundle may include the results that it was converted from
        return []
    return sorted(filter(_list_fold_directories, [*path.glob("*/"), *path.glob("Dataset*/*/")]))


def _find_checkpoint(fold_directory: Path) -> Path:
    for name in _CHECKPOINT_NAMES:
        if (fold_directory / name).is_file():
            return fold_directory / name
    raise InputError(
        f"{fold_directory}: has neither checkpoint_final nor checkpoint_best, as .pth or .safetensors. "
        "To use another checkpoint, give its file as the model."
    )
