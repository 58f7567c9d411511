"""Self-contained HTML pages from the templates."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from clms_monai import __version__
from clms_monai.io import atomic_path

_PACKAGE = "clms_monai.reporting"


def write_page(path: Path, template: str, *, package: str = _PACKAGE, **context: Any) -> None:
    """Write the result of `render_template` to `path`, unless the file already has that content."""
    content = render_template(template, package=package, **context).encode()
    if path.is_file() and path.read_bytes() == content:
        return
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def render_template(template: str, *, package: str = _PACKAGE, **context: Any) -> str:
    """Render `template` from `package` with `context`. It may extend this package's templates."""
    return _get_environment(package).get_template(template).render(version=__version__, **context)


@cache
def _get_environment(package: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, _PACKAGE)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
