"""Access to the optional package `nnunetv2`."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from clms_monai.errors import InputError


def require_nnunet() -> None:
    """Raise an `InputError` that names the extra to install, unless `nnunetv2` is installed."""
    if find_spec("nnunetv2") is None:
        raise InputError("An nnU-Net model needs the package nnunetv2. Run: pip install 'clms-monai[nnunet]'")


def import_nnunet(module_name: str) -> ModuleType:
    """Return the module `nnunetv2.<module_name>`."""
    require_nnunet()
    return import_module(f"nnunetv2.{module_name}")
