"""The flips, rotation, training window and component filter for classes other than a task's own."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from clms_monai.redaction import get_logger
from clms_monai.transforms.label_analysis import COLUMN_AXIS, LabelProperties, analyse_labels

logger = get_logger(__name__)

_MAX_DEGREES = 30  # a larger rotation can exchange sides, as a flip does
_AXIS_NAMES = ("up-down", "left-right")


@dataclass(frozen=True, kw_only=True)
class ClassSettings:
    """The settings of a training run that depend on its classes.

    Attributes:
        flips: the in-plane axes that may be mirrored: 0 for up-down, 1 for left-right.
        degrees: the largest rotation in augmentation, or None if the method has no such setting.
        window: the side of a 2D training patch, in pixels, or None if a patch is always the network's whole input.
        postprocessing: the config of the post-processing.
    """

    flips: list[int]
    degrees: float | None
    window: int | None
    postprocessing: Any


def derive_class_settings(
    configured: ClassSettings,
    defaults: ClassSettings,
    labels: Iterable[Tensor],
    class_names: Sequence[str],
    *,
    size: int | None,
    explicit_flips: bool = False,
) -> ClassSettings:
    """Restrict a task's default settings to those that are safe for `labels`, and log the result.

    Args:
        configured: the settings of this run. Any that differs from `defaults` is explicit, and is kept.
        defaults: the task's settings for its own classes.
        labels: the training labels, each of shape (1, rows, columns, slices).
        class_names: the names of the values 1, 2, 3…
        size: the side of a 2D network's input in inference, in pixels, or None for a 3D network.
        explicit_flips: whether `configured.flips` is explicit although it equals the default.
    """
    properties = analyse_labels(labels, class_names)
    settings = configured
    if configured.flips == defaults.flips and not explicit_flips:
        settings = _derive_geometry(settings, defaults, properties, size)
    else:
        logger.info("Flips: %s, as configured.", _format_axes(settings.flips))
    if configured.postprocessing == defaults.postprocessing:
        postprocessing = _restrict_component_filter(configured.postprocessing, properties, class_names)
        settings = replace(settings, postprocessing=postprocessing)
    else:
        logger.info("Post-processing: as configured.")
    return settings


def _derive_geometry(
    settings: ClassSettings, defaults: ClassSettings, properties: LabelProperties, size: int | None
) -> ClassSettings:
    axes = properties.asymmetric_axes
    if not axes:
        logger.info("Flips: %s. No class keeps to one side in the training labels.", _format_axes(settings.flips))
        return settings
    settings = replace(settings, flips=[axis for axis in settings.flips if axis not in axes])
    if COLUMN_AXIS in axes:
        # Adaptation rotates by up to 180 degrees wherever up-down flips are allowed.
        settings = replace(settings, flips=[])
        # A random crop hides the position in the slice, which may be all that distinguishes two classes.
        if size is not None and settings.window == defaults.window:
            settings = replace(settings, window=size)
            logger.info("Training window: %d, so that patches show the position in the slice.", size)
    if settings.degrees is not None and settings.degrees == defaults.degrees:
        settings = replace(settings, degrees=min(settings.degrees, _MAX_DEGREES))
    logger.info(
        "Flips: %s, because the classes of the training labels depend on their %s position.",
        _format_axes(settings.flips),
        _format_axes(axes),
    )
    return settings


def _restrict_component_filter(postprocessing: Any, properties: LabelProperties, class_names: Sequence[str]) -> Any:
    """Return the `postprocessing` config with `KeepMainComponentd` limited to the connected classes."""
    postprocessing = copy.deepcopy(postprocessing)
    filtered_names = []
    for transform in list(postprocessing.get("transforms", [])):
        if not transform["_target_"].endswith("KeepMainComponentd"):
            continue
        if properties.connected_classes:
            transform["applied_labels"] = list(properties.connected_classes)
        else:
            postprocessing["transforms"].remove(transform)
        filtered_names = [class_names[value - 1] for value in properties.connected_classes]
    if filtered_names:
        logger.info(
            "Only the main connected component is kept for: %s. Each is one component in every training label.",
            ", ".join(filtered_names),
        )
    if unfiltered_names := [name for name in class_names if name not in filtered_names]:
        logger.info("All connected components are kept for: %s.", ", ".join(unfiltered_names))
    return postprocessing


def _format_axes(axes: Iterable[int]) -> str:
    return " and ".join(_AXIS_NAMES[axis] for axis in sorted(axes)) or "none"
