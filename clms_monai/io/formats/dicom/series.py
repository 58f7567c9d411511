"""Grouping of DICOM files into series, and selection of series."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path

from pydicom import Dataset

from clms_monai.errors import InputError
from clms_monai.io.filesystem import list_files
from clms_monai.io.formats.dicom.files import (
    Frame,
    get_frame_count,
    get_object_type,
    read_header,
    translate_dicom_errors,
)
from clms_monai.io.formats.suffixes import filter_dicom_files
from clms_monai.io.redaction import extract_phi_tokens
from clms_monai.io.validation import format_truncated_list
from clms_monai.redaction import register_path

_MAX_LISTED_SERIES = 30
_MAX_LISTED_DESCRIPTIONS = 60


class SeriesType(StrEnum):
    """What a series holds, in order of preference. The frames of a 2D series have no position."""

    VOLUME = "volume"
    IMAGE_2D = "2D"
    LOCALIZER = "localizer"


@dataclass(eq=False)
class Series:
    """The files and identifying attributes of one series."""

    uid: str
    type: SeriesType = SeriesType.VOLUME
    number: str = ""
    description: str = ""
    patient_id: str = field(default="", repr=False)
    study_uid: str = ""
    phi_tokens: frozenset[str] = field(default=frozenset(), repr=False)
    files: list[Path] = field(default_factory=list, repr=False)
    slice_count: int = 0

    @property
    def directory(self) -> Path:
        """The deepest directory that contains all files."""
        return Path(os.path.commonpath({file.parent for file in self.files}))

    def __str__(self) -> str:
        return f"series {self.number or '?'} {self.description!r} ({self.slice_count} slices, UID {self.uid})"


@dataclass
class SeriesIndex:
    """The contents of a set of DICOM files.

    Attributes:
        series: the image series.
        segmentations: the SEG files, by the UID of the series that they refer to.
        skipped: the number of other files, by description.
        headers: the headers of the first volume only, which bounds the memory.
    """

    series: list[Series] = field(default_factory=list)
    segmentations: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    skipped: Counter[str] = field(default_factory=Counter)
    headers: dict[Path, Dataset] = field(default_factory=dict, repr=False)


def index_files(paths: Iterable[Path]) -> SeriesIndex:
    """Read the header of each of `paths` once, and group the files into series."""
    index = SeriesIndex()
    series_by_key: dict[tuple[str, ...], Series] = {}
    damaged_files: dict[Path, str] = {}  # path -> series UID, if it is readable
    for path in paths:
        try:
            with translate_dicom_errors(path):
                header = read_header(path)
                match get_object_type(header):
                    case "image":
                        _add_image(index, series_by_key, path, header)
                    case "SEG":
                        references = header.get("ReferencedSeriesSequence") or [Dataset()]
                        index.segmentations[str(references[0].get("SeriesInstanceUID"))].append(path)
                    case "damaged":
                        damaged_files[path] = str(header.get("SeriesInstanceUID"))
                    case "RTSTRUCT":
                        index.skipped["RTSTRUCT files"] += 1
                    case _:
                        index.skipped["DICOM files that are not images"] += 1
        except InputError:
            damaged_files[path] = ""
    index.series = list(series_by_key.values())
    _add_damaged_files(index, damaged_files)
    return index


def index_directory(directory: Path) -> SeriesIndex:
    """Index the DICOM files below `directory`."""
    return index_files(filter_dicom_files(list_files(directory)))


def filter_series(directory: Path, all_series: Sequence[Series], selector: str | None) -> list[Series]:
    """Return the series of `directory` that match `selector`, or those of the preferred type if it is None."""
    if selector is None:
        return _filter_preferred_type(all_series)
    matches = []
    for alternative in selector.split("|"):
        matches += _match_series(all_series, alternative.strip().casefold())
    if not matches:
        raise InputError(f"{directory}: no series matches {selector!r}. It has:{format_series_list(all_series)}")
    return list(dict.fromkeys(matches))


def select_single_series(directory: Path, all_series: Sequence[Series], selector: str | None) -> Series:
    """Return the one series of `directory` that matches `selector`. Raise `InputError` for none or several."""
    if not all_series:
        raise InputError(f"{directory}: holds no DICOM images.")
    matches = filter_series(directory, all_series, selector)
    if len(matches) > 1:
        raise InputError(
            f"{directory}: has {len(matches)} series. Set the option or manifest "
            f"column 'series' to the description, number or UID of one:{format_series_list(matches)}"
        )
    return matches[0]


def format_series_list(all_series: Sequence[Series]) -> str:
    """Return one indented line for each series or, for a large export, the series count of each description."""
    if len(all_series) <= _MAX_LISTED_SERIES:
        return "".join(f"\n    {series}" for series in all_series)
    description_counts = Counter(series.description for series in all_series)
    entries = [f"{count} series {description!r}" for description, count in description_counts.most_common()]
    return "\n    " + format_truncated_list(entries, _MAX_LISTED_DESCRIPTIONS)


def _add_image(index: SeriesIndex, series_by_key: dict[tuple[str, ...], Series], path: Path, header: Dataset) -> None:
    patient_id = str(header.get("PatientID") or "")
    uid = str(header.get("SeriesInstanceUID") or "")
    series_type = _get_series_type(path, header)
    key = (patient_id, uid or str(path.parent), series_type)
    if key not in series_by_key:
        series_by_key[key] = Series(
            uid=uid,
            type=series_type,
            number=str(header.get("SeriesNumber") or ""),
            description=str(header.get("SeriesDescription") or header.get("ProtocolName") or "").strip(),
            patient_id=patient_id,
            study_uid=str(header.get("StudyInstanceUID") or ""),
            phi_tokens=extract_phi_tokens(header),
        )
    series = series_by_key[key]
    series.files.append(path)
    series.slice_count += get_frame_count(header)

    is_first_volume = series_type == SeriesType.VOLUME and (not index.headers or series.files[0] in index.headers)
    holds_pixels = getattr(header, "buffer", None) is not None  # true for a deflated file
    if is_first_volume and not holds_pixels:
        index.headers[path] = header


def _add_damaged_files(index: SeriesIndex, damaged_files: dict[Path, str]) -> None:
    """Add each damaged file to every series that it may belong to, so that no series is read with a slice missing."""
    series_by_directory = defaultdict(list)
    for series in index.series:
        for directory in {file.parent for file in series.files}:
            series_by_directory[directory].append(series)
    for path, series_uid in damaged_files.items():
        sibling_series = series_by_directory[path.parent]
        if not sibling_series:
            placeholder = Series(uid="")
            sibling_series.append(placeholder)
            index.series.append(placeholder)
        matching_series = [series for series in sibling_series if series.uid == series_uid]
        for series in matching_series or sibling_series:
            series.files.append(path)
            register_path(path, series.phi_tokens)


def _get_series_type(path: Path, header: Dataset) -> SeriesType:
    if re.search("LOCALIZER|SCOUT", str(header.get("ImageType")).upper()):
        return SeriesType.LOCALIZER
    if Frame(path, header, 0).has_position:
        return SeriesType.VOLUME
    return SeriesType.IMAGE_2D


def _filter_preferred_type(all_series: Sequence[Series]) -> list[Series]:
    for series_type in SeriesType:
        matches = [series for series in all_series if series.type == series_type]
        if matches:
            return matches
    return []


def _match_series(all_series: Sequence[Series], selector: str) -> list[Series]:
    """Return the matches of the strictest rule that has any, so that `t2` prefers `T2` to `T2 sag`."""
    is_number = selector.isdigit()
    rules: list[Callable[[Series], bool]] = [
        lambda series: selector in (series.uid, series.description.casefold()),
        lambda series: selector == "all",
        lambda series: is_number and selector.lstrip("0") == series.number.lstrip("0"),
        lambda series: not is_number and selector in series.description.casefold(),
        lambda series: fnmatchcase(series.description.casefold(), selector),
    ]
    for rule in rules:
        matches = [series for series in all_series if rule(series)]
        if matches:
            return _filter_preferred_type(matches)
    return []
