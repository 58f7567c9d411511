"""The cases, labels and predictions of one evaluation, aligned to each scan's grid and scored."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from monai.data import MetaTensor
from tqdm import tqdm

from clms_monai.errors import InputError
from clms_monai.evaluation.classes import get_recorded_class_order, resolve_classes
from clms_monai.evaluation.metrics import VolumeMetrics, get_axis_steps
from clms_monai.evaluation.predictions import Predictions, get_recorded_value
from clms_monai.io import Case, check_cases, parse_label_map, read_probabilities
from clms_monai.io.class_matching import ClassMatcher
from clms_monai.io.images import open_case, to_meta_tensor
from clms_monai.io.label_layers import find_overlaps, flatten_layers, get_class_mask
from clms_monai.io.label_maps import IGNORE_LABEL, LabelMap
from clms_monai.io.labels import read_label_layers
from clms_monai.io.validation import format_truncated_list
from clms_monai.redaction import get_logger
from clms_monai.transforms.orient import get_acquisition_axis

logger = get_logger(__name__)


class Study:
    """Scores the predictions of several models against the labels of `cases`.

    Args:
        cases: each needs a label.
        models: the prediction directories.
        classes: the class names. Default: those that the predictions record, or else those of the labels.
        label_map: applies to the labels. Default: the map that the predictions record.
        prediction_map: applies to masks from other tools. Default: `label_map`, if it only merges values.
        plane: the slice plane of volumes that have no plane of acquisition.

    Attributes:
        classes: the name of each class index.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        models: Sequence[Predictions],
        *,
        classes: Sequence[str] | None,
        label_map: Mapping | str | None,
        prediction_map: Mapping | str | None,
        plane: str,
    ) -> None:
        self.cases = {case.id: case for case in cases}
        self.models = models
        self.plane = plane
        _validate_labelled(cases)
        check_cases(cases, labels=True)
        self._headers = {case.id: open_case(case)[0] for case in cases}
        self._log_header_notices()

        if label_map is None and (label_map := get_recorded_value(models, "label_map")):
            logger.info("Reading labels with the label_map that the model was trained with: %s", label_map)
        self.label_map = parse_label_map(label_map)
        self._explicit_prediction_map = parse_label_map(prediction_map)
        # A map that changes none of its own targets is correct whether or not a mask has been mapped already.
        is_idempotent = all(self.label_map.get(target, target) == target for target in self.label_map.values())
        inherits_label_map = prediction_map is None and is_idempotent
        self.prediction_map = self.label_map if inherits_label_map else self._explicit_prediction_map

        self._grids = {case_id: header.grid for case_id, header in self._headers.items()}
        self._class_names, self._class_values = resolve_classes(cases, models, self._grids, classes, self.label_map)
        self.classes = dict(enumerate(self._class_names, start=1))

    def read_display_label(self, case: Case, like: MetaTensor) -> MetaTensor:
        """Return the label for display, (1, *spatial): inner classes on top, and ignored voxels as background."""
        layers = self._read_label(case)
        return _to_display_mask(layers, layers, like)

    def read_display_prediction(self, model: Predictions, case: Case, like: MetaTensor) -> MetaTensor:
        """Return a prediction for display, as `read_display_label` returns the label."""
        return _to_display_mask(self._read_prediction(model, case), self._read_label(case), like)

    def score_cases(self, metrics: VolumeMetrics, device: torch.device) -> pd.DataFrame:
        """Return the cases table, with one row per case, model and class."""
        cases = tqdm(self.cases.values(), "Scoring", unit="case", leave=False, disable=None, delay=2)
        return pd.DataFrame([row for case in cases for row in self._score_case(case, metrics, device)])

    def _log_header_notices(self) -> None:
        """Log what was assumed about the scans' geometry, which affects every distance and volume."""
        notices = [f"{header.name}: {notice}." for header in self._headers.values() for notice in header.notices]
        if notices:
            remainder = f" There are {len(notices) - 1} more such notices." if len(notices) > 1 else ""
            logger.warning("%s%s", notices[0], remainder)

    def _read_label(self, case: Case) -> np.ndarray:
        assert case.label is not None
        matcher = ClassMatcher(
            classes=self._class_names,
            label_map=self.label_map,
            class_values=self._class_values,
            ignore_value=case.ignore_value,
        )
        return read_label_layers(case.label, self._grids[case.id], matcher, case.label_names)[0]

    def _read_prediction(self, model: Predictions, case: Case) -> np.ndarray:
        label_map = self.prediction_map
        value_names = None
        if model.record.get("classes"):
            # The record names the values. Its masks, even edited ones, are then matched like any named segments.
            names = model.record["classes"]
            values = model.record.get("class_values") or range(1, len(names) + 1)
            value_names = dict(zip(values, names, strict=True))
            label_map = self._create_recorded_map(model)
        matcher = ClassMatcher(
            classes=self._class_names,
            label_map=label_map,
            class_values=self._class_values,
            map_parameter="prediction_map",
        )
        return read_label_layers(model.masks[case.id], self._grids[case.id], matcher, value_names)[0]

    def _create_recorded_map(self, model: Predictions) -> LabelMap:
        """Map the recorded class names to class indices. Of `prediction_map`, only names apply to such a model."""
        order = get_recorded_class_order(model, self._class_names)
        label_map: LabelMap = {}
        for name, name_index in zip(model.record["classes"], order, strict=True):
            label_map[name.casefold()] = name_index + 1
        return label_map | {key: index for key, index in self._explicit_prediction_map.items() if isinstance(key, str)}

    def _read_probabilities(self, model: Predictions, case: Case, like: MetaTensor) -> dict[int, torch.Tensor]:
        """Return the probability map (*spatial) of each class index; empty if the model wrote none."""
        probabilities = read_probabilities(model.directory, case.id, like=like)
        if probabilities is None:
            return {}
        order = get_recorded_class_order(model, self._class_names)
        if len(probabilities) != len(order):
            raise InputError(
                f"{model.directory}, case {case.id}: the probabilities have {len(probabilities)} channels, "
                f"expected one for each of {len(order)} classes."
            )
        return {name_index + 1: channel for name_index, channel in zip(order, probabilities, strict=True)}

    def _score_case(self, case: Case, metrics: VolumeMetrics, device: torch.device) -> list[dict[str, Any]]:
        geometry_image = self._create_geometry_image(case)
        axis_steps = get_axis_steps(geometry_image)
        slice_axis = get_acquisition_axis(geometry_image, self.plane) if geometry_image.ndim == 4 else -1
        label = self._read_label(case)
        ignored = None
        if label.max() == IGNORE_LABEL:
            ignored = torch.from_numpy(get_class_mask(label, IGNORE_LABEL)).to(device)
            if ignored.all():
                raise InputError(f"case {case.id}: every voxel of its label is ignored, so it cannot be scored.")
        rows = []
        for model in self.models:
            prediction = _restore_outer_classes(self._read_prediction(model, case), label)
            probabilities = self._read_probabilities(model, case, geometry_image)
            identifiers = {"case": case.id, "patient": case.patient, "site": case.site or "", "model": model.name}
            for class_index, class_name in self.classes.items():
                try:
                    scores = metrics.score_masks(
                        torch.from_numpy(get_class_mask(prediction, class_index)).to(device),
                        torch.from_numpy(get_class_mask(label, class_index)).to(device),
                        axis_steps=axis_steps,
                        slice_axis=slice_axis,
                        probability=probabilities.get(class_index),
                        ignored=ignored,
                    )
                except InputError as error:
                    raise InputError(f"{model.directory}, case {case.id}: {error}") from error
                rows.append(identifiers | {"class": class_name, "status": _get_status(scores)} | scores)
        return rows

    def _create_geometry_image(self, case: Case) -> MetaTensor:
        """Return an uninitialised image with the scan's geometry. Scoring does not need the scan's voxels."""
        header = self._headers[case.id]
        image = to_meta_tensor(np.empty((1, *header.grid.shape), np.uint8), header.grid, case.images[0])
        if header.slice_axis is not None:
            image.meta["slice_axis"] = header.slice_axis
        return image


def _validate_labelled(cases: Sequence[Case]) -> None:
    unlabelled_ids = [case.id for case in cases if not case.label]
    if unlabelled_ids:
        raise InputError(
            f"{len(unlabelled_ids)} of {len(cases)} cases have no label to score against: "
            f"{format_truncated_list(unlabelled_ids)}. "
            "Give a manifest with a label column, or select labelled cases with site or split."
        )


def _restore_outer_classes(prediction: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Add the outer class to a single-layer `prediction` where it correctly predicts a class nested in it.

    One label map can hold only the inner class there, so a perfect one would otherwise miss part of the outer class.
    """
    if len(prediction) > 1:
        return prediction
    layers = [prediction[0]]
    for overlap in find_overlaps(label):
        if overlap.is_nested:
            is_shared = get_class_mask(label, overlap.smaller_class) & get_class_mask(label, overlap.larger_class)
            is_correct = is_shared & (prediction[0] == overlap.smaller_class)
            layers.append(np.where(is_correct, np.uint8(overlap.larger_class), np.uint8(0)))
    return np.stack(layers) if len(layers) > 1 else prediction


def _to_display_mask(layers: np.ndarray, label: np.ndarray, like: MetaTensor) -> MetaTensor:
    mask = flatten_layers(layers)
    is_hidden = (mask == IGNORE_LABEL) | get_class_mask(label, IGNORE_LABEL)
    return MetaTensor(torch.from_numpy(np.ascontiguousarray(np.where(is_hidden, 0, mask))), meta=dict(like.meta))


def _get_status(scores: Mapping[str, float]) -> str:
    if math.isnan(scores["sensitivity"]):
        return "both empty" if scores["dice"] == 1 else "spurious"
    return "missed" if math.inf in scores.values() else "ok"
