"""The cases that a training or adaptation run uses."""

import statistics
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from monai.data import MetaTensor

from clms_monai.data.planning import ScanGeometry, VolumePlanner
from clms_monai.errors import InputError
from clms_monai.io import Case, check_cases, find_cases
from clms_monai.io.images import open_case
from clms_monai.redaction import get_logger
from clms_monai.transforms.orient import Reorientation

logger = get_logger(__name__)


class Cohort:
    """The cases of `data`, by split. `site`, `series` and `model_channel_count` are as in `find_cases`."""

    def __init__(
        self, *, data: str | Path, site: str | None = None, series: str | None = None, model_channel_count: int = 1
    ) -> None:
        self.data = data
        self.site = site
        self.series = series
        self.model_channel_count = model_channel_count

    @cached_property
    def cases(self) -> list[Case]:
        """The cases of every split."""
        return find_cases(self.data, site=self.site, series=self.series, model_channel_count=self.model_channel_count)

    @cached_property
    def train(self) -> list[Case]:
        """The `train` split, or every case if none has a split."""
        splits = {case.split for case in self.cases}
        if splits == {None}:
            return self.cases
        if "train" not in splits:
            split_names = ", ".join(sorted(filter(None, splits)))
            raise InputError(f"{self.data}: has no case in the train split, only in: {split_names}.")
        return [case for case in self.cases if case.split == "train"]

    @cached_property
    def adaptation_cases(self) -> list[Case]:
        """The `train` split and the cases without a split, except those of a patient in another split."""
        held_out_patients = {_get_patient_key(case) for case in self.cases if case.split not in (None, "train")}
        cases = [
            case
            for case in self.cases
            if case.split == "train" or (case.split is None and _get_patient_key(case) not in held_out_patients)
        ]
        return cases or self.train  # `train` raises the error that lists the splits

    @property
    def supervised_adaptation_cases(self) -> list[Case]:
        """`adaptation_cases` without those that have neither a split nor a label, unless that leaves none."""
        return [case for case in self.adaptation_cases if case.split or case.label] or self.adaptation_cases

    @property
    def val(self) -> list[Case]:
        """The `val` split."""
        return [case for case in self.cases if case.split == "val"]

    @property
    def sites(self) -> list[str]:
        """The site names of `train`."""
        return list_sites(self.train)

    @property
    def sequences(self) -> int:
        """The channel count of a scan, in one file or several. A 2D colour image counts as one channel."""
        check_cases(self.train[:1], labels=True)
        return sum(1 if len(header.grid.shape) == 2 else header.channel_count for header in open_case(self.train[0]))

    def log_selection(self, used_cases: Sequence[Case], purpose: str) -> None:
        """Log how many cases are used for `purpose`, and how many of each split are left out."""
        used_ids = {case.id for case in used_cases}
        excluded_counts = Counter(case.split for case in self.cases if case.id not in used_ids)
        descriptions = [
            f"{count} in the {split} split" if split else f"{count} without a split"
            for split, count in excluded_counts.items()
        ]
        logger.info(
            "Using %d of %d cases for %s; leaving out %s.",
            len(used_ids),
            len(self.cases),
            purpose,
            ", ".join(descriptions) or "none",
        )

    def spacing_to_fill(self, size: int, plane: str) -> float | None:
        """Return the pixel size at which the median field of view is `size` pixels; None if no spacing is known."""
        check_cases(self.train, labels=True)
        fields_of_view = []
        for case in self.train:
            shape, reorientation = _read_oriented_shape(case, plane)
            if reorientation.spacing:
                in_plane_axes = zip(shape[:2], reorientation.spacing, strict=True)
                fields_of_view.append(max(count * spacing for count, spacing in in_plane_axes))
        return round(statistics.median(fields_of_view) / size, 4) if fields_of_view else None

    def create_planner(self, plane: str) -> VolumePlanner:
        """Return a 3D network's planner for the headers of `train`. Raises `InputError` if a scan is not a volume."""
        check_cases(self.train, labels=True)
        geometries = []
        for case in self.train:
            shape, reorientation = _read_oriented_shape(case, plane)
            if len(shape) == 2 or shape[2] == 1:
                raise InputError(
                    f"{case.images[0]}: is a 2D image of shape {shape}, and spatial_dims=3 needs volumes. "
                    "Use spatial_dims=2."
                )
            spacing = None
            if reorientation.spacing and reorientation.slice_spacing:
                spacing = (*reorientation.spacing, reorientation.slice_spacing)
            geometries.append(ScanGeometry(shape, spacing))
        return VolumePlanner.from_scans(geometries)


def _read_oriented_shape(case: Case, plane: str) -> tuple[tuple[int, ...], Reorientation]:
    """Return the shape (rows, columns[, slices]) and the reorientation of a case's scan, from its header."""
    header = open_case(case)[0]
    meta: dict[str, object] = {"spacing_known": header.grid.spacing_known}
    if header.slice_axis is not None:
        meta["slice_axis"] = header.slice_axis
    voxels = torch.zeros(()).expand(1, *header.grid.shape)
    image = MetaTensor(voxels, affine=torch.tensor(header.grid.affine), meta=meta)
    reorientation = Reorientation.from_image(image, plane)
    return tuple(header.grid.shape[axis] for axis in reorientation.order), reorientation


def list_sites(cases: Sequence[Case]) -> list[str]:
    """Return the distinct site names of `cases`, sorted."""
    return sorted({case.site for case in cases if case.site})


def _get_patient_key(case: Case) -> tuple[str, str | None]:
    # Without a patient column, sites that number their cases alike do not share patients.
    site = case.site if case.patient == case.id else None
    return case.patient, site
