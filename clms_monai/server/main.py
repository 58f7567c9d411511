"""`clms serve`: a MONAI Label server for one model and one directory of scans, on the loopback interface."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.config.options import ServeOptions
from clms_monai.errors import InputError
from clms_monai.redaction import get_logger
from clms_monai.server.confinement import is_inside
from clms_monai.server.model_store import ModelStore
from clms_monai.server.monai_label import load_monailabel
from clms_monai.server.studies import RUN_DIRECTORY_NAME, Studies
from clms_monai.server.temporary_storage import TemporaryStorage
from clms_monai.workflows.output_guard import validate_output_directory

if TYPE_CHECKING:
    import uvicorn

logger = get_logger(__name__)

_HOST = "127.0.0.1"
_CLEAN_UP_INTERVAL_SECONDS = 30


def serve(
    *,
    model: str | Path,
    studies: str | Path,
    site: str | None = None,
    port: int | None = None,
    device: str | None = None,
) -> None:
    """Run a MONAI Label server until it is interrupted. Takes the options of `clms serve --help`."""
    load_monailabel()
    options = ServeOptions.parse({"model": model, "studies": studies, "site": site, "port": port, "device": device})
    initial_model = ModelFolder(options.model.absolute())
    studies_directory = options.studies.absolute()
    validate_studies_directory(studies_directory)
    study_set = Studies(
        studies_directory,
        site=options.site,
        class_names=initial_model.classes,
        class_values=initial_model.metadata.class_values,
    )
    with ExitStack() as stack:
        listener = stack.enter_context(_create_listener(options.port))
        stack.enter_context(_lock_run_directory(study_set.run_directory))
        models = ModelStore(
            initial_model, run_directory=study_set.run_directory, site=options.site, device=options.device
        )
        stack.enter_context(_exit_on_termination_signals())
        server = stack.enter_context(create_server(models, study_set))
        # At level INFO, every request would log the path of a temporary directory.
        prediction_logger = logging.getLogger("clms_monai.workflows.predict")
        stack.callback(prediction_logger.setLevel, prediction_logger.level)
        prediction_logger.setLevel(logging.WARNING)
        if models.current.path != initial_model.path:
            logger.info("Using the model that was adapted here earlier: %s", models.current.path)
        logger.info(
            "Submitted masks go to %s, and adapted models to %s.", study_set.corrections_directory, models.directory
        )
        logger.info("Serving %d scans at http://%s:%d. Stop with Ctrl-C.", len(study_set.cases), _HOST, options.port)
        server.run([listener])


@contextmanager
def create_server(models: ModelStore, studies: Studies) -> Iterator[uvicorn.Server]:
    """Yield a server that is ready to run. On exit, stop a running adaptation and delete the temporary files."""
    load_monailabel()
    import uvicorn

    from clms_monai.server.app import App
    from clms_monai.server.routes import create_application

    storage = TemporaryStorage(studies.run_directory / "temporary")
    with storage.activate():
        app = App(models, studies, storage)
        application = create_application(app)
        config = uvicorn.Config(
            application,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_level="warning",
            timeout_graceful_shutdown=5,
            # uvicorn calls this periodically, so uploads also expire while no request arrives.
            callback_notify=application.clean_up_if_idle,
            timeout_notify=_CLEAN_UP_INTERVAL_SECONDS,
        )
        try:
            yield uvicorn.Server(config)
        finally:
            app.adaptation_task.stop_run()


def validate_studies_directory(directory: Path) -> None:
    """Raise `InputError` unless the server can write in `directory` without writing to a model or outside it."""
    if not directory.is_dir():
        raise InputError(f"studies: {directory} is not a directory. Give a directory of scans.")
    run_directory = directory / RUN_DIRECTORY_NAME
    validate_output_directory(run_directory)
    for path in [run_directory, *run_directory.rglob("*")]:
        if not is_inside(path, directory):
            raise InputError(f"{path}: is a link that leads outside {directory}. Remove it.")


def _create_listener(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"port: cannot listen on {port} ({cause}). Choose another port.") from error


@contextmanager
def _lock_run_directory(run_directory: Path) -> Iterator[None]:
    try:
        run_directory.mkdir(exist_ok=True)
        lock = FileLock(run_directory / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"{run_directory.parent}: another server is offering these studies. Stop it first.") from None
    except OSError as error:
        raise InputError(
            f"{run_directory}: cannot be written ({error.strerror}), and masks and models are stored there."
        ) from error
    with lock:
        yield


@contextmanager
def _exit_on_termination_signals() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM and SIGHUP. Their default action would leave uploads and a subprocess behind."""
    signal_numbers = []
    if threading.current_thread() is threading.main_thread():
        signal_numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # Under nohup, SIGHUP is ignored and must stay so.
    signal_numbers = [number for number in signal_numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in signal_numbers:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)
