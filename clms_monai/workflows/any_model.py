"""Opening a model of any supported kind as a model directory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from clms_monai.bundle.model_folder import UNFINISHED_MARKER, ModelFolder
from clms_monai.errors import InputError
from clms_monai.interop.nnunet.results import is_nnunet_results
from clms_monai.runtime.distributed import broadcast_object, get_world_size, is_main_process, synchronize_exit
from clms_monai.runtime.seeding import seeded_rng


@contextmanager
def open_any_model(path: Path, output: Path | None = None) -> Iterator[ModelFolder]:
    """Yield the model directory `path`, or a temporary import of the nnU-Net results or MONAI bundle at `path`.

    An import's content depends only on the model, so a run that is repeated or resumed recognises it.

    Args:
        output: the command's output directory. Under `torchrun`, the import is written beside it, where the processes
            of every node can read it.
    """
    if not _needs_import(path):
        yield ModelFolder(path)
        return
    with ExitStack() as stack:
        temporary_directory = None
        if is_main_process():
            parent = None
            if output is not None and get_world_size() > 1:
                parent = next(directory for directory in output.absolute().parents if directory.is_dir())
            temporary_directory = stack.enter_context(TemporaryDirectory(prefix=".clms-import-", dir=parent))
        model_directory = Path(str(broadcast_object(temporary_directory)), "model")
        with synchronize_exit():
            _import_with_defaults(path, model_directory)
            yield ModelFolder(model_directory)


def _needs_import(path: Path) -> bool:
    """Files and bare names are included, because their import raises the most specific error."""
    if ModelFolder.is_model_directory(path) or (path / UNFINISHED_MARKER).exists():
        return False
    if not path.is_dir():
        return path.is_file() or str(path).isidentifier()
    inference_configs = list(path.glob("configs/inference.*"))
    # A task's bundle, or a model directory that lacks its record, is not a third party's.
    is_own_bundle = any(b"clms_monai.Prediction" in config.read_bytes() for config in inference_configs)
    return is_nnunet_results(path) or (bool(inference_configs) and not is_own_bundle)


def _import_with_defaults(path: Path, model_directory: Path) -> None:
    # Imported on use, so that opening a model directory does not wait for it.
    from clms_monai.workflows.import_model import read_bundle_model, read_nnunet_model, save_imported_model

    try:
        with seeded_rng(0):  # a bundle initialises its network from the global generator
            imported_model = read_nnunet_model(path) if is_nnunet_results(path) else read_bundle_model(path)
    except InputError as error:
        raise InputError(f"{error}\nThe model was read as `clms import` reads it without options.") from error
    save_imported_model(imported_model, model_directory)
