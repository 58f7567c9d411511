"""Parsing of file and directory names into a role (image or label), a split and a pairing key."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from clms_monai.io.cases import SPLITS
from clms_monai.io.formats import suffixes

_IMAGE_WORDS = "image|img|imaging|volume|scan|original|dicom"
_LABEL_WORDS = "label|labelmap|lbl|mask|seg|segmentation|annotation|gt|ground[ _-]?truth"
_SPLIT_WORDS = "|".join(sorted(SPLITS, key=len, reverse=True))
_DIRECTORY_PATTERN = re.compile(
    rf"(?P<split_prefix>{_SPLIT_WORDS})?[ _-]?"
    rf"(?:(?P<image>{_IMAGE_WORDS})|(?P<label>{_LABEL_WORDS}))?s?"
    rf"[ _-]?(?P<split_suffix>{_SPLIT_WORDS})?"
)
_LABEL_WORD_PATTERN = re.compile(rf"(?<![a-z])(?:{_LABEL_WORDS})s?(?![a-z])")
_IMAGE_WORD_PATTERN = re.compile(rf"(?<![a-z])(?:{_IMAGE_WORDS})s?(?![a-z])")

type PairingKey = tuple[tuple[str, ...], str | None, str]


@dataclass(frozen=True)
class ParsedDirectory:
    """The meaning of a directory's path relative to the data directory.

    Attributes:
        parts: the directory names that denote neither a split nor a role.
        split: the split that a directory name denotes.
        role: the role that a directory name denotes.
    """

    parts: tuple[str, ...]
    split: str | None
    role: Literal["image", "label"] | None


@dataclass(frozen=True)
class ParsedFile:
    """The meaning of a file's path relative to the data directory.

    Attributes:
        directory: the parsed parent directory.
        name: the stem without the words for image and label. It is equal for a scan and its label.
        has_label_name: whether the file name marks the file as a label.
    """

    directory: ParsedDirectory
    name: str
    has_label_name: bool

    @property
    def key(self) -> PairingKey:
        """A key that is equal for a scan and its label."""
        return self.directory.parts, self.directory.split, self.name


def parse_directory(relative_path: Path) -> ParsedDirectory:
    """Parse the path of a directory. Inner directory names override outer ones."""
    parts = []
    split = None
    role: Literal["image", "label"] | None = None
    for part in relative_path.parts:
        match = _DIRECTORY_PATTERN.fullmatch(part.casefold())
        if not match or not any(match.groups()):
            parts.append(part)
            continue
        split = SPLITS.get(match["split_prefix"] or match["split_suffix"], split)
        if match["image"]:
            role = "image"
        elif match["label"]:
            role = "label"
    return ParsedDirectory(tuple(parts), split, role)


def parse_file(relative_path: Path) -> ParsedFile:
    """Parse the path of a scan or label."""
    name, label_word_count = _LABEL_WORD_PATTERN.subn("", suffixes.get_stem(relative_path).casefold())
    name = _IMAGE_WORD_PATTERN.sub("", name)
    name = re.sub(r"[\W_]+", "_", name).strip("_")
    has_label_name = label_word_count > 0 or suffixes.get_suffix(relative_path) == ".seg.nrrd"
    return ParsedFile(parse_directory(relative_path.parent), name, has_label_name)
