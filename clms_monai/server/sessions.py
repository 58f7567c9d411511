"""The replacement of MONAI Label's `Sessions`, which uses session ids as paths. Method names are its interface."""

from dataclasses import dataclass
from pathlib import Path

from clms_monai.errors import InputError
from clms_monai.server.temporary_storage import SCAN_TIMEOUT_SECONDS, TemporaryStorage


@dataclass(frozen=True)
class Session:
    """A scan in temporary storage. `image` is its path."""

    image: str

    def to_json(self) -> dict[str, int]:
        return {"expiry": SCAN_TIMEOUT_SECONDS}

    def to_str(self) -> str:
        return str(self.to_json())


class Sessions:
    """The id of a session is the content hash of its scan."""

    def __init__(self, storage: TemporaryStorage) -> None:
        self._storage = storage

    def add_session(self, file: str, expiry: int = 0, uncompress: bool = False) -> tuple[str, Session]:
        """Store the scan `file`. `expiry` and `uncompress` come from the client, and are ignored."""
        session_id = self._storage.add_scan(Path(file))
        return session_id, self.get_session(session_id)

    def get_session(self, session_id: str, update_ts: bool = True) -> Session:
        path = self._storage.find_scan(session_id)
        if path is None:
            # If this returned None, MONAI Label would segment the study that has the request's image id.
            raise InputError("The session has expired. Close the scene and load the scan again.")
        return Session(str(path))

    def remove_session(self, session_id: str) -> None:
        self._storage.remove_scan(session_id)
