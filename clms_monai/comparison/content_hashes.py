"""Content hashes of scans and labels, which identify the data of a stored run independently of its path."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from clms_monai.io import Case, read_image
from clms_monai.io.writing import hash_file
from clms_monai.runtime.hashing import compute_fingerprint

_DETACHED_HEADERS = (".mhd", ".nhdr", ".hdr")


class ContentHasher:
    """Hashes cases and files, and caches the hash of each path."""

    def __init__(self) -> None:
        self._cache: dict[Path, str] = {}

    def hash_cases(self, cases: Iterable[Case], *, labels: bool = False, tags: bool = False) -> str:
        """Return the hash of the ids and scans of `cases`, and optionally of their labels and slice tags."""
        return compute_fingerprint([self._describe_case(case, labels, tags) for case in cases])

    def hash_path(self, path: Path) -> str:
        """Return the hash of a file, or of the files below a directory independently of their names."""
        if path not in self._cache:
            if path.is_dir():
                file_hashes = [self.hash_path(file) for file in path.rglob("*") if file.is_file()]
                self._cache[path] = compute_fingerprint(sorted(file_hashes))
            else:
                voxels = [read_image(path)] if path.suffix.lower() in _DETACHED_HEADERS else []
                self._cache[path] = compute_fingerprint(hash_file(path), voxels)
        return self._cache[path]

    def _describe_case(self, case: Case, labels: bool, tags: bool) -> list[Any]:
        # The order of a series' files is irrelevant, whereas the order of the sequences is that of the channels.
        image_hashes = sorted(map(self.hash_path, case.dicom_files or case.images[:1]))
        image_hashes += map(self.hash_path, case.images[1:])
        label_hash = self.hash_path(case.label) if labels and case.label else None
        tags_cell = case.extra.get("tags") if tags else None
        description: list[Any] = [case.id, case.series, image_hashes, label_hash, tags_cell]
        # These columns change what is read from the same files.
        settings = {name: cell for name, cell in case.extra.items() if name.startswith(("series_", "fill_nan"))}
        if settings:
            description.append(sorted(settings.items()))
        if label_hash and (case.ignore_value or case.label_names):
            description += [case.ignore_value, sorted((case.label_names or {}).items())]
        return description
