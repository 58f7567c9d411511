"""Import of MONAI Label's server without the packages that only its disabled routes use."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from types import ModuleType
from typing import Any

from clms_monai.errors import InputError

VERSION = "0.8.5"
_INSTALL_INSTRUCTIONS = (
    f"clms serve needs MONAI Label {VERSION}. In a checkout of clms-monai, run `make install-label`; elsewhere, "
    f"`pip install -r path/to/clms-monai/requirements-label.txt && pip install --no-deps monailabel=={VERSION}`."
)
# pydicom-seg fails under pydicom 3. ITK takes 1.4 GB, and would change how MONAI reads files. Most others are clients
# of remote archives, which this server must never reach.
_STUBBED_MODULES = (
    *("dicomweb_client", "dicomweb_client.ext.gcp.session_utils", "dicomweb_client.session_utils", "girder_client"),
    *("google", "google.auth", "google.auth.transport.requests", "itk", "nrrd", "pydicom_seg", "schedule"),
    *("timeloop", "watchdog.events", "watchdog.observers", "watchdog.observers.polling"),
)


class _StubModule(ModuleType):
    """A module in which every attribute is a class that raises `RuntimeError` when it is instantiated."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_error(*args: Any, **kwargs: Any) -> None:
            raise RuntimeError(f"{self.__name__}.{name} is not part of clms serve.")

        return type(name, (), {"__init__": raise_error})


@contextmanager
def _stub_unused_modules() -> Iterator[None]:
    import_module("monai")  # before the stubs, so that its optional imports do not find them
    names = [name for name in _STUBBED_MODULES if name not in sys.modules]
    sys.modules.update({name: _StubModule(name) for name in names})
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


def load_monailabel() -> None:
    """Import the server, under settings that neither the environment nor a `.env` file can change."""
    try:
        # The middleware and the replaced routes are written for this release.
        installed_version = import_module("monailabel").__version__
        if installed_version != VERSION:
            raise InputError(f"{_INSTALL_INSTRUCTIONS} Version {installed_version} is installed.")
        settings = import_module("monailabel.config").settings
        for name, field in type(settings).model_fields.items():
            setattr(settings, name, field.default)
        settings.MONAI_LABEL_SESSIONS = False
        settings.MONAI_LABEL_AUTO_UPDATE_SCORING = False
        # The import prints that every origin is allowed, which `RequestGuard` prevents.
        with _stub_unused_modules(), redirect_stdout(io.StringIO()):
            import_module("monailabel.app")
        import_module("uvicorn")
    except ImportError as error:
        raise InputError(f"{_INSTALL_INSTRUCTIONS} ({error})") from error
