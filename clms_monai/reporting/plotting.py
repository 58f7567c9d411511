"""The shared Matplotlib style, and deterministic rendering of figures."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from clms_monai.reporting.drawing import encode_data_uri

FULL_WIDTH_INCHES = 10  # at this width a figure's text has the size of the report's
GREY = "#98a2ae"
BLUE = "#1769aa"
ORANGE = "#d55e00"
TEXT_COLOUR = "#1c2733"

_STYLE = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "text.color": TEXT_COLOUR,
    "text.parse_math": False,  # a case id may contain dollar signs
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "clms",
}
_METADATA_WITHOUT_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Replace the user's Matplotlib settings with the report's style. Create and render figures in this context."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser renders SVG text with its own fonts
        font_logger = logging.getLogger("fontTools")  # logs every glyph of a PDF at level INFO
        stack.callback(font_logger.setLevel, font_logger.level)
        font_logger.setLevel(logging.WARNING)
        yield


def create_subplots(
    row_count: int, column_count: int, height: float, width: float = FULL_WIDTH_INCHES
) -> tuple[Figure, np.ndarray]:
    """Return a figure of `width` by `height` inches, and its axes of shape (row_count, column_count)."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as "svg", "pdf" or "png". Equal figures give equal bytes."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=150, metadata=_METADATA_WITHOUT_DATE[file_format])
    return buffer.getvalue()


def encode_svg_uri(svg: bytes) -> str:
    return encode_data_uri(svg, "image/svg+xml")


def elide_text(text: str, max_length: int = 24) -> str:
    """Elide the middle of `text`, since long names usually differ at their ends, and blank control characters."""
    text = "".join(character if character.isprintable() else " " for character in text)
    if len(text) <= max_length:
        return text
    prefix_length = max_length // 3
    suffix_length = max_length - prefix_length - 1
    return f"{text[:prefix_length]}…{text[-suffix_length:]}"
