"""The output guard of every command: nothing foreign is overwritten, and nothing is written into a model directory.

| A command writes | It calls |
|---|---|
| a model directory | `lock_model_output`, then `is_finished` |
| a set of result files | `stage_files` |
| a directory that it owns and resumes | `claim_directory` |
| one file | `validate_output_file` |
| anything else | `validate_output_directory` |
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from clms_monai.bundle.model_folder import RECORD_PATH, UNFINISHED_MARKER, ModelFolder
from clms_monai.errors import InputError
from clms_monai.io.writing import TEMPORARY_PREFIX, atomic_path, hash_file, write_json
from clms_monai.runtime.distributed import barrier, is_main_process, synchronize_exit

ADVICE = "Choose another output directory."

# A directory holds a model if it matches every glob pattern of one row.
_MODEL_SIGNATURES = (
    (RECORD_PATH,),
    (UNFINISHED_MARKER,),
    ("configs/metadata.json", "models/*.*"),  # MONAI bundle with weights
    ("plans.json", "dataset.json"),  # nnU-Net results
    ("model.ts", "model.onnx"),  # TorchScript and ONNX export
)


def get_run_directory(output: Path) -> Path:
    """Return the directory for the resume state and reports of the model `output`. It is a sibling of `output`."""
    return Path(f"{os.path.abspath(output)}.run")


def contains_model(directory: Path) -> bool:
    """Return whether `directory` holds a model of this package, a MONAI bundle, nnU-Net results or an export."""
    return any(all(any(directory.glob(pattern)) for pattern in patterns) for patterns in _MODEL_SIGNATURES)


def validate_output_directory(output: Path, *, may_be_model: bool = False) -> None:
    """Raise `InputError` if `output` cannot be a directory, or is a model directory or inside one.

    Args:
        output: the directory to write to. It need not exist.
        may_be_model: allow `output` itself to be a model directory, for commands that write a model.
    """
    if any(path.exists() and not path.is_dir() for path in (output, *output.parents)):
        raise InputError(f"{output}: is not a directory, because a file has this path or a part of it. {ADVICE}")
    _validate_outside_models(output, may_be_model=may_be_model)


def validate_output_file(path: Path, content: bytes | None = None) -> None:
    """Raise `InputError` if `path` is inside a model directory, or exists with bytes other than `content`.

    Args:
        path: the file to write.
        content: the bytes to write. With None, only the location is validated.
    """
    validate_output_directory(path.parent)
    _validate_outside_models(path)
    if path.is_dir():
        raise InputError(f"{path}: is a directory, and a file was expected. Choose another path.")
    if content is not None and path.exists() and path.read_bytes() != content:
        raise InputError(f"{path}: exists, and differs from the file that would be written. Choose another path.")


def validate_replaceable_file(path: Path, signature: bytes) -> None:
    """Raise `InputError` if `path` exists and lacks `signature`, which every file that the caller writes contains."""
    validate_output_file(path)
    if path.exists() and signature not in path.read_bytes():
        raise InputError(f"{path}: was not written by this command, and is never overwritten. {ADVICE}")


def validate_empty_directory(output: Path) -> None:
    """Raise `InputError` if `output` holds any entry that is not hidden."""
    if any(output.glob("[!.]*")):
        raise InputError(f"{output}: is not empty, and existing files are never overwritten. {ADVICE}")


def _validate_outside_models(output: Path, *, may_be_model: bool = False) -> None:
    # Archivers follow symbolic links, so a link out of a model directory leaks as much as a link into one.
    target = output.resolve()
    ancestors = set(target.parents)
    for parent in Path(os.path.abspath(output)).parents:
        ancestors |= {parent.resolve(), *parent.resolve().parents}
    if not may_be_model:
        ancestors.add(target)
    for directory in sorted(ancestors):
        if contains_model(directory):
            raise InputError(
                f"{output}: is in the model directory {directory}, which is sent to other sites and must hold only "
                "the model. Choose an output outside it."
            )


@contextmanager
def lock_model_output(output: Path) -> Iterator[None]:
    """Validate and lock a model directory and its run directory. `output` must be empty or hold a model."""
    with lock_output(output, get_run_directory(output) / "lock"):
        is_finished(output)  # raises if `output` holds other files
        yield


@contextmanager
def lock_output(output: Path, lock_path: Path) -> Iterator[None]:
    """Validate `output`, exclude other runs from it, and delete the temporary files of a killed run.

    `output` may be a model directory only if `lock_path` is outside it.
    """
    validate_output_directory(output, may_be_model=True)
    validate_output_directory(lock_path.parent)
    lock = _acquire_lock(output, lock_path) if is_main_process() else nullcontext()
    with synchronize_exit(), lock:
        barrier()
        yield


@contextmanager
def _acquire_lock(output: Path, lock_path: Path) -> Iterator[None]:
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{output}: another run is writing to it. Wait until that run ends. {ADVICE}") from None
    with lock:
        for temporary_path in lock_path.parent.glob(f"{TEMPORARY_PREFIX}*"):
            temporary_path.unlink()
        try:
            yield
        finally:
            with suppress(OSError):  # rmdir fails if the directory is not empty
                lock_path.unlink()
                lock_path.parent.rmdir()


def is_finished(output: Path, job: str | None = None) -> bool:
    """Return whether `output` holds the complete model with the fingerprint `job`, or any model if `job` is None.

    Raises:
        InputError: if `output` holds another model, or other files.
    """
    is_incomplete = (output / UNFINISHED_MARKER).exists()
    if is_incomplete:
        stored_job = (output / UNFINISHED_MARKER).read_text(encoding="utf-8")
    elif ModelFolder.is_model_directory(output):
        stored_job = ModelFolder(output).record["job"]
    else:
        validate_empty_directory(output)
        return False
    if job is not None and stored_job != job:
        raise InputError(f"{output}: holds a model made from other data or settings. {ADVICE}")
    return not is_incomplete


def claim_directory(output: Path, marker_name: str, identity: Any, *, description: str) -> None:
    """Mark `output` as owned by one job. It must be empty, or already have the same marker.

    Args:
        output: the directory to own.
        marker_name: the name of the JSON file that stores `identity`.
        identity: JSON values that identify the job.
        description: what a directory with another identity holds, for the error message.
    """
    validate_output_directory(output)
    marker_path = output / marker_name
    # List first: a concurrent process writes the marker before any other file.
    has_entries = any(output.glob("[!.]*"))
    if not marker_path.exists():
        if has_entries:
            raise InputError(f"{output}: is not empty, and has no {marker_name}. {ADVICE}")
        write_json(marker_path, identity)
    with suppress(ValueError):
        if json.loads(marker_path.read_bytes()) == identity:
            return
    raise InputError(f"{output}: holds {description}. {ADVICE}")


@contextmanager
def stage_files(output: Path, *, owner: str | None = None, is_claimed: bool = False) -> Iterator[Path]:
    """Yield a temporary directory, then copy all of its files to `output`, or none if one would be overwritten.

    A file that already has the staged content is left untouched.

    Args:
        output: the destination directory. It is validated on entry.
        owner: a command name. Files that this command staged earlier are replaced, or deleted if obsolete, unless
            they were edited since. With None, no file is ever replaced.
        is_claimed: `output` passed `claim_directory`. If it has no record of content hashes, its files belong to
            `owner`.
    """
    validate_output_directory(output)
    with TemporaryDirectory() as temporary_directory:
        staging_directory = Path(temporary_directory)
        yield staging_directory
        paths = sorted(path for path in staging_directory.rglob("*") if path.is_file())
        hashes = {path.relative_to(staging_directory).as_posix(): hash_file(path) for path in paths}
        if owner is None:
            _copy_files(staging_directory, output, _find_changed_files(output, hashes, {}))
        else:
            output.mkdir(parents=True, exist_ok=True)
            with FileLock(output / f".clms-{owner}.lock"):
                _replace_owned_files(staging_directory, output, hashes, owner, is_claimed)


def _replace_owned_files(source: Path, output: Path, hashes: dict[str, str], owner: str, is_claimed: bool) -> None:
    record_path = output / f".clms-{owner}.json"
    owned_hashes: dict[str, list[str]] = {}
    if record_path.exists():
        owned_hashes = json.loads(record_path.read_bytes())
    elif is_claimed:
        owned_hashes = {name: [hash_file(output / name)] for name in hashes if (output / name).is_file()}
    changed_names = _find_changed_files(output, hashes, owned_hashes)
    if not changed_names:
        return
    # Record the old and the new hashes first, so that an interrupted copy leaves only owned files.
    pending_hashes = {name: [*owned_hashes.get(name, []), content_hash] for name, content_hash in hashes.items()}
    write_json(record_path, owned_hashes | pending_hashes)
    _copy_files(source, output, changed_names)
    for name in owned_hashes.keys() - hashes.keys():
        path = output / name
        if path.resolve().is_relative_to(output.resolve()) and path.is_file() and hash_file(path) in owned_hashes[name]:
            path.unlink()
    write_json(record_path, {name: [content_hash] for name, content_hash in hashes.items()})


def _find_changed_files(output: Path, hashes: dict[str, str], owned_hashes: dict[str, list[str]]) -> list[str]:
    """Return the names in `hashes` that must be written. Raise `InputError` if one would replace a foreign file."""
    changed_names = []
    for name, content_hash in hashes.items():
        path = output / name
        validate_output_file(path)
        existing_hash = hash_file(path) if path.exists() else None
        if existing_hash == content_hash:
            continue
        if existing_hash is not None and existing_hash not in owned_hashes.get(name, []):
            raise InputError(f"{path}: already holds other results or edits, which are never overwritten. {ADVICE}")
        changed_names.append(name)
    return changed_names


def _copy_files(source: Path, output: Path, names: Iterable[str]) -> None:
    for name in names:
        with atomic_path(output / name) as temporary_path:
            shutil.copyfile(source / name, temporary_path)


def validate_distinct_models(output: Path, input_model: Path) -> None:
    """Raise `InputError` if the model directory `output` is `input_model`, or inside it."""
    if output.resolve().is_relative_to(input_model.resolve()):
        raise InputError(f"{output}: is the model that is being read, or lies in it. {ADVICE}")
