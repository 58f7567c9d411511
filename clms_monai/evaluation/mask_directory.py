"""A directory of masks, and what its prediction record says about their origin."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor

from clms_monai.errors import InputError
from clms_monai.io import read_label
from clms_monai.io.cases import normalize_name
from clms_monai.io.formats import suffixes
from clms_monai.io.json_files import read_json
from clms_monai.io.masks import get_probabilities_path
from clms_monai.io.validation import format_truncated_list
from clms_monai.io.writing import decode_file_name, hash_file, to_file_name
from clms_monai.runtime.hashing import compute_fingerprint

RECORD_FILE_NAME = "predictions.json"
PENDING_DIRECTORY_NAME = ".pending"


def compute_scan_fingerprint(image: MetaTensor) -> str:
    """Return the content hash of a scan's voxels, (channels, *spatial), and affine."""
    return compute_fingerprint(None, [image, image.affine])


def list_pending_entries(directory: Path) -> list[Path]:
    """Return the per-case entry files of a run that is in progress or was interrupted."""
    return sorted((directory / PENDING_DIRECTORY_NAME).glob("[!.]*.json"))


def list_mask_files(directory: Path) -> list[Path]:
    """Return the visible files in `directory` that have the suffix of a mask format."""
    paths = sorted(directory.glob("[!.]*"))
    return [path for path in paths if suffixes.get_suffix(path) and path.is_file()]


class MaskDirectory:
    """The masks in `path` at construction time, from `predict`, an editor or another tool.

    Attributes:
        record: the content of `predictions.json`. Empty if `predict` did not write the directory.
        entries: the record's entry of each case, by case id.
        files: all mask files.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        record = read_json(path / RECORD_FILE_NAME) if (path / RECORD_FILE_NAME).is_file() else None
        # Other tools write files of the same name.
        self.record: dict[str, Any] = record if isinstance(record, dict) and "classes" in record else {}
        self.entries: dict[str, dict[str, Any]] = dict(self.record.get("cases", {}))
        for entry_path in list_pending_entries(path):
            self.entries |= read_json(entry_path)
        self.files = list_mask_files(path)
        self._files_by_stem: dict[str, list[Path]] = defaultdict(list)
        for file in self.files:
            self._files_by_stem[_to_lookup_key(suffixes.get_stem(file))].append(file)
        self._recorded_stems = {_to_lookup_key(to_file_name(case_id)) for case_id in self.entries}

    def find_files(self, case_id: str) -> list[Path]:
        """Return every mask file that is named after the case."""
        stems = [_to_lookup_key(to_file_name(case_id))]
        # Slicer proposes `a.nii.gz.seg.nrrd` for a segmentation that it loaded from `a.nii.gz`.
        predicted_name = normalize_name(self.entries.get(case_id, {}).get("file") or "")
        if predicted_name not in self._recorded_stems:
            stems.append(predicted_name)
        return [path for stem in stems for path in self._files_by_stem.get(stem, [])]

    def find_edited_file(self, case_id: str) -> Path | None:
        """Return the case's mask that differs from the recorded prediction, if any. Several are an `InputError`."""
        paths = [path for path in self.find_files(case_id) if not self._matches_record(case_id, path)]
        if len(paths) > 1:
            raise InputError(
                f"{self.path}: holds several masks of case {case_id} that are not unmodified predictions: "
                f"{format_truncated_list(path.name for path in paths)}. Keep only one of them."
            )
        return paths[0] if paths else None

    def find_unverified_file(self, case_id: str) -> Path | None:
        """Like `find_edited_file`, but also return a recorded mask that has no content hash to verify it."""
        edited_path = self.find_edited_file(case_id)
        if edited_path or "mask_hash" in self.entries.get(case_id, {}):
            return edited_path
        return next(iter(self.find_files(case_id)), None)

    def get_state_name(self, case_id: str) -> str | None:
        """Return the name of the site state that predicted the case, if the record has it."""
        return self.entries.get(case_id, {}).get("state")

    def _matches_record(self, case_id: str, path: Path) -> bool:
        entry = self.entries.get(case_id, {})
        if normalize_name(entry.get("file") or "") != _to_lookup_key(path.name):
            return False
        if "mask_hash" in entry:
            return hash_file(path) == entry["mask_hash"]
        # Release 0.3.0 recorded only the foreground voxel count, which an edit may preserve.
        return int(torch.count_nonzero(read_label(path))) == entry.get("foreground")

    def has_stale_probabilities(self, case_id: str) -> bool:
        """Return whether the case has a probability file that was not written together with its recorded mask."""
        path = get_probabilities_path(self.path, case_id)
        entry = self.entries.get(case_id, {})
        if "probabilities" not in entry or not path.is_file():
            return False
        if "probabilities_hash" in entry:
            return hash_file(path) != entry["probabilities_hash"]
        return not entry["probabilities"]

    def validate_scans(self, fingerprints: Iterable[tuple[str, str]]) -> None:
        """Raise `InputError` if a (case id, scan fingerprint) pair contradicts the record."""
        stale_ids = [
            case_id
            for case_id, fingerprint in fingerprints
            if self.entries.get(case_id, {}).get("scan", fingerprint) != fingerprint
        ]
        if stale_ids:
            raise InputError(
                f"{self.path}: the masks of {format_truncated_list(stale_ids)} were predicted from another scan than "
                "the one that the case has now. Restore those scans, or delete those masks and run predict again."
            )

    def has_scan_fingerprint(self, case_id: str) -> bool:
        """Return whether the record identifies the scan of this case."""
        return "scan" in self.entries.get(case_id, {})


def _to_lookup_key(file_name: str) -> str:
    return normalize_name(decode_file_name(file_name))
