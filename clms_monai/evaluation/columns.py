"""The columns of the cases table, and the titles and number formats of the metrics."""

import math
import re

import pandas as pd

ALL_SITES = "all sites"
IDENTIFIER_COLUMNS = ["case", "patient", "site", "model", "class", "status"]

_FRACTION_TITLES = {
    "dice": "Dice",
    "iou": "IoU",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "aupr": "AUPR",
    "surface_dice": "Surface Dice",
    "slice_dice_2d": "2D slice Dice",
}
_UNIT_SYMBOLS = {"mm": "mm", "mm2": "mm²", "ml": "ml", "px": "px", "percent": "%"}


def get_metric_columns(cases: pd.DataFrame) -> list[str]:
    """Return the metrics for which at least one case has a value."""
    return [name for name in cases.columns if name not in IDENTIFIER_COLUMNS and cases[name].notna().any()]


def is_distance_metric(metric: str) -> bool:
    return re.fullmatch(r"(asd|hd[\d.]+)_(mm|px)", metric) is not None


def is_tested_metric(metric: str) -> bool:
    """Return whether models are tested on `metric`. Sizes and signed errors are not monotonic in quality."""
    return metric in _FRACTION_TITLES or is_distance_metric(metric) or metric.endswith("_percent")


def is_summary_metric(metric: str) -> bool:
    """Return whether `metric` belongs in the summary table."""
    return metric in ("dice", "surface_dice") or is_distance_metric(metric)


def format_metric_title(metric: str) -> str:
    """Return the heading of `metric`, with its unit."""
    name, _, unit = metric.rpartition("_")
    if metric in _FRACTION_TITLES or unit not in _UNIT_SYMBOLS:
        return _FRACTION_TITLES.get(metric, metric)
    if is_distance_metric(metric):
        name = name.upper()
    else:
        name = name.replace("_abs_", " abs. ").replace("_", " ").capitalize()
    return f"{name} ({_UNIT_SYMBOLS[unit]})"


def format_metric_value(value: float, metric: str = "dice", *, signed: bool = False) -> str:
    """Format `value` with the precision of `metric`. NaN becomes a dash."""
    if math.isnan(value):
        return "–"
    if metric == "specificity":  # most of a scan is background, so the leading digits are nines
        digits = 4
    elif metric in _FRACTION_TITLES:
        digits = 3
    elif is_distance_metric(metric):
        digits = 2
    else:
        digits = 0 if metric.endswith("_px") else 1
    sign_option = "+" if signed else ""
    return f"{value:{sign_option}.{digits}f}".replace("inf", "∞").replace("-", "−")


def format_p_value(p_value: float) -> str:
    if math.isnan(p_value):
        return "–"
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def format_count(quantity: int, noun: str) -> str:
    """Format `quantity` with the singular or plural of `noun`."""
    return f"{quantity:,} {noun}{'' if quantity == 1 else 's'}"
