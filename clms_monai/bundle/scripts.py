"""Temporary access to a bundle's own `scripts` package."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

_PACKAGE = "scripts"


@contextmanager
def import_scripts(bundle_directory: Path) -> Iterator[None]:
    """Make `import scripts` refer to `bundle_directory/scripts`, if that exists, and restore `sys.modules` on exit.

    Objects that were built inside the block keep their own modules, so several bundles can be used in one process.
    """
    package_directory = bundle_directory.absolute() / _PACKAGE
    if not package_directory.is_dir():
        yield
        return
    previous_modules = _remove_modules()
    previous_dont_write_bytecode = sys.dont_write_bytecode
    # Bytecode files hold local paths, which must not enter a model directory.
    sys.dont_write_bytecode = True
    try:
        invalidate_caches()
        _load_package(package_directory)
        yield
    finally:
        sys.dont_write_bytecode = previous_dont_write_bytecode
        _remove_modules()
        sys.modules.update(previous_modules)


def _remove_modules() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == _PACKAGE]
    return {name: sys.modules.pop(name) for name in names}


def _load_package(package_directory: Path) -> None:
    init_path = package_directory / "__init__.py"
    spec = spec_from_file_location(_PACKAGE, init_path) if init_path.is_file() else None
    spec = spec or ModuleSpec(_PACKAGE, loader=None)
    spec.submodule_search_locations = [str(package_directory)]
    package = module_from_spec(spec)
    sys.modules[_PACKAGE] = package
    if spec.loader is not None:
        spec.loader.exec_module(package)
