"""Temporary files of requests, and uploaded scans that are not among the studies."""

import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from clms_monai.io import read_image
from clms_monai.io.formats import suffixes
from clms_monai.server.confinement import validate_upload
from clms_monai.server.content_hash import compute_content_hash

SCAN_TIMEOUT_SECONDS = 3600
MAX_SCAN_COUNT = 8


@dataclass
class _StoredScan:
    path: Path
    last_access_time: float


class TemporaryStorage:
    """A private directory. A request's files are deleted when no request is open, and a scan after a timeout."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.request_directory = directory / "requests"
        self._scans: dict[str, _StoredScan] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Create the directory, make it the default of `tempfile`, and delete it on exit."""
        shutil.rmtree(self.directory, ignore_errors=True)  # a killed server leaves its files
        self.directory.mkdir(mode=0o700)
        self.request_directory.mkdir()
        # MONAI Label writes uploads to the default directory of `tempfile`.
        previous_directory = tempfile.tempdir
        tempfile.tempdir = str(self.request_directory)
        try:
            yield
        finally:
            tempfile.tempdir = previous_directory
            shutil.rmtree(self.directory, ignore_errors=True)

    def create_path(self, suffix: str) -> Path:
        """Return an unused path for a file of the current request."""
        return self.request_directory / f"{secrets.token_hex(8)}{suffix}"

    def contains_file(self, name: object) -> bool:
        """Return whether `name` is the path of a request's file or of a stored scan."""
        paths = [*self.request_directory.iterdir(), *(scan.path for scan in self._scans.values())]
        return any(name == str(path) for path in paths)

    def add_scan(self, upload_path: Path) -> str:
        """Move an uploaded scan into the storage, and return its content hash."""
        validate_upload(upload_path)
        content_hash = compute_content_hash(read_image(upload_path))
        self.remove_scan(content_hash)
        if len(self._scans) == MAX_SCAN_COUNT:
            self.remove_scan(min(self._scans, key=lambda key: self._scans[key].last_access_time))
        path = upload_path.rename(self.directory / f"{content_hash}{suffixes.get_suffix(upload_path)}")
        self._scans[content_hash] = _StoredScan(path, time.monotonic())
        return content_hash

    def find_scan(self, content_hash: str) -> Path | None:
        """Return the file of a stored scan and restart its timeout, or return None if it has been deleted."""
        scan = self._scans.get(content_hash)
        if scan is None:
            return None
        scan.last_access_time = time.monotonic()
        return scan.path

    def remove_scan(self, content_hash: str) -> None:
        if scan := self._scans.pop(content_hash, None):
            scan.path.unlink(missing_ok=True)

    def clean_up(self) -> None:
        """Delete the files of requests, and the expired scans. No request may be open."""
        for path in self.request_directory.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        for content_hash, scan in list(self._scans.items()):
            if time.monotonic() - scan.last_access_time > SCAN_TIMEOUT_SECONDS:
                self.remove_scan(content_hash)
