"""The scans that the server offers, and their submitted corrections."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

import pandas as pd
from monai.data import MetaTensor

from clms_monai.errors import InputError
from clms_monai.io import (
    Case,
    atomic_path,
    find_cases,
    find_mask,
    read_case,
    read_label,
    to_file_name,
    write_csv,
    write_json,
    write_mask,
)
from clms_monai.io.cases import normalize_name
from clms_monai.io.class_matching import is_placeholder_name
from clms_monai.io.formats import suffixes
from clms_monai.io.geometry import compute_alignment
from clms_monai.io.images import open_case
from clms_monai.io.labels import IGNORE_LABEL, open_label
from clms_monai.io.masks import to_class_values
from clms_monai.redaction import get_logger
from clms_monai.server.confinement import is_inside, iterate_image_files, validate_case_confinement, validate_upload
from clms_monai.server.content_hash import compute_content_hash

logger = get_logger(__name__)

RUN_DIRECTORY_NAME = "clms.run"  # case discovery skips directories whose names end in `.run`
_MAX_FILE_STEM_LENGTH = 170


class Studies:
    """The cases of a directory, as `clms predict` finds them, and the uploaded scans that have a correction.

    Attributes:
        cases: the cases by id.
        run_directory: the only directory that the server writes to.
        corrections_directory: the submitted masks. Models with other classes use another directory.
    """

    def __init__(
        self,
        directory: Path,
        *,
        site: str | None,
        class_names: Sequence[str],
        class_values: Sequence[int] | None = None,
    ) -> None:
        self.directory = directory
        self.site = site
        self.class_names = list(class_names)
        self.class_values = class_values
        self.run_directory = directory / RUN_DIRECTORY_NAME
        self.corrections_directory = self.run_directory / "corrections" / to_file_name("+".join(class_names))
        self.cases: dict[str, Case] = {}
        self._uploads_directory = self.run_directory / "uploads"
        self._corrected_hashes_path = self.corrections_directory / ".content_hashes.json"
        self._hash_cache: dict[str, tuple[object, str]] = {}  # case id -> (file signature, content hash)
        corrected_uploads = [case for case in self._list_uploads() if self.find_correction(case.id)]
        for case in [*find_cases(directory, site=site), *corrected_uploads]:
            try:
                validate_case_confinement(case, directory)
            except InputError as error:
                logger.warning("Not served: %s", error)
                continue
            if case.id in self.cases:
                raise InputError(f"{case.images[0]}: has the case id {case.id!r} of another scan. Remove one of them.")
            self.cases[case.id] = case
        if not self.cases:
            raise InputError(f"{directory}: contains no scan whose files are all inside it.")

    def get_case(self, case_id: object) -> Case:
        """Return the case with the id `case_id`, which comes from a request and is never used as a path."""
        if not isinstance(case_id, str) or case_id not in self.cases:
            raise InputError(f"There is no case {case_id!r} among the studies.")
        validate_case_confinement(self.cases[case_id], self.directory)  # a link may have changed since the start
        return self.cases[case_id]

    def get_content_hash(self, case_id: str) -> str:
        """Return the content hash of a case. The scan is read again only if one of its files has changed."""
        case = self.get_case(case_id)
        paths = [path for path in iterate_image_files(case.images[0]) if path.is_file()]
        signature = [(path, path.stat().st_ctime_ns, path.stat().st_size) for path in paths]
        if case_id not in self._hash_cache or self._hash_cache[case_id][0] != signature:
            self._hash_cache[case_id] = (signature, compute_content_hash(read_case(case)))
        return self._hash_cache[case_id][1]

    def create_upload_case(self, path: Path) -> Case:
        """Return the case of an uploaded file, whose stem is the percent-encoded case id."""
        return Case(unquote(suffixes.get_stem(path)), (path,), site=self.site)

    def find_correction(self, case_id: str) -> Path | None:
        path = find_mask(self.corrections_directory, case_id)
        return path if path and is_inside(path, self.directory) else None

    def find_verified_correction(self, case_id: str) -> Path | None:
        """Like `find_correction`, but raise `InputError` if the scan was replaced after its mask was submitted."""
        path = self.find_correction(case_id)
        expected_hash = self._read_corrected_hashes().get(case_id) if path else None
        if expected_hash is not None and expected_hash != self.get_content_hash(case_id):
            raise InputError(
                f"{path}: was drawn on another scan than the one that is now case {case_id!r}. "
                "Restore that scan, or move the mask out of its directory."
            )
        return path

    def save_correction(self, case_id: str, mask_path: Path, segment_names: Sequence[str]) -> None:
        """Store a submitted mask. `segment_names` names its values 1, 2, 3… if the file itself has no names."""
        case = self.get_case(case_id)
        self.find_verified_correction(case_id)  # raises if another scan's correction would be overwritten
        image = read_case(case)
        self._write_correction(case, image, self._read_mask(mask_path, image, segment_names))

    def add_corrected_upload(self, upload: Case, name: str, mask_path: Path, segment_names: Sequence[str]) -> str:
        """Store the mask of an uploaded scan, and return the scan's case id.

        The scan is added to the studies under `name`, with a number appended if that id is in use. If a study has
        the same content, the mask becomes that study's correction instead.
        """
        image = read_case(upload)
        mask = self._read_mask(mask_path, image, segment_names)
        if case_id := self._find_identical_case(upload, compute_content_hash(image)):
            self.save_correction(case_id, mask_path, segment_names)
            return case_id
        stem = _encode_case_id(self._create_case_id(name))
        path = self._uploads_directory / f"{stem}{suffixes.get_suffix(upload.images[0])}"
        with atomic_path(path) as temporary_path:
            shutil.copyfile(upload.images[0], temporary_path)
        case = self.create_upload_case(path)
        self._write_correction(case, image, mask)
        self.cases[case.id] = case
        return case.id

    def _list_uploads(self) -> list[Case]:
        return [self.create_upload_case(path) for path in sorted(self._uploads_directory.glob("[!.]*"))]

    def _create_case_id(self, name: str) -> str:
        name = name[:_MAX_FILE_STEM_LENGTH]
        while len(_encode_case_id(name)) > _MAX_FILE_STEM_LENGTH:
            name = name[:-1]
        name = name.strip() or "upload"
        used_ids = {normalize_name(case.id) for case in [*self.cases.values(), *self._list_uploads()]}
        case_id = name
        number = 1
        while normalize_name(case_id) in used_ids or find_mask(self.corrections_directory, case_id):
            number += 1
            case_id = f"{name}-{number}"
        return case_id

    def _find_identical_case(self, upload: Case, content_hash: str) -> str | None:
        upload_header = open_case(upload)[0]
        for case_id in self.cases:
            with suppress(InputError):  # the study is unreadable, or has another grid
                compute_alignment(upload_header, open_case(self.get_case(case_id))[0].grid)
                if self.get_content_hash(case_id) == content_hash:
                    return case_id
        return None

    def _read_mask(self, path: Path, image: MetaTensor, segment_names: Sequence[str]) -> MetaTensor:
        validate_upload(path)
        # Slicer numbers segments by their order, which the user can change, so a value alone identifies no class.
        for name in segment_names:
            if is_placeholder_name(name) and name not in self.class_names:
                raise InputError(
                    f"The segment {name!r} is none of the model's classes ({', '.join(self.class_names)}). "
                    "Rename or remove it."
                )
        return read_label(path, like=image, classes=self.class_names, label_names=dict(enumerate(segment_names, 1)))

    def _read_corrected_hashes(self) -> dict[str, str]:
        """Return the content hash that each case had when its mask was submitted."""
        if not self._corrected_hashes_path.exists():
            return {}
        return json.loads(self._corrected_hashes_path.read_bytes())

    def _write_correction(self, case: Case, image: MetaTensor, mask: MetaTensor) -> None:
        content_hashes = self._read_corrected_hashes()
        content_hashes[case.id] = compute_content_hash(image)
        write_json(self._corrected_hashes_path, content_hashes)
        previous_path = self.find_correction(case.id)
        path = write_mask(
            to_class_values(mask, self.class_values),
            like=image,
            folder=self.corrections_directory,
            case=case,
            classes=self.class_names,
            class_values=self.class_values,
            format="nrrd" if (mask == IGNORE_LABEL).any() else None,  # only NRRD can declare ignored voxels
        )
        if previous_path is not None and previous_path != path:
            previous_path.unlink()  # a mask in another format would take precedence over the new one


def is_on_case_grid(mask_path: Path, case: Case) -> bool:
    """Return whether the uploaded mask `mask_path` is on the voxel grid of `case`, from the headers alone."""
    validate_upload(mask_path)
    grid = open_case(case)[0].grid
    mask_header = open_label(mask_path, grid)
    try:
        compute_alignment(mask_header, grid)
    except InputError:
        return False
    return True


def write_unlabelled_manifest(path: Path, cases: Sequence[Case]) -> Path:
    """Write a manifest of `cases` without labels or splits, and return `path`."""
    rows = []
    for case in cases:
        row = {**case.extra, "case": case.id, "site": case.site, "series": case.series, "image": str(case.images[0])}
        for number, image_path in enumerate(case.images[1:], start=2):
            row[f"image_{number}"] = str(image_path)
        rows.append(row)
    write_csv(path, pd.DataFrame(rows).dropna(axis="columns", how="all"))
    return path


def _encode_case_id(case_id: str) -> str:
    """Return a file stem from which `unquote` restores `case_id`. Slicer's volume names contain colons."""
    return quote(case_id, safe=" ").replace(".", "%2E")
