"""Resolution of the image ids in requests to scans.

The Slicer plugin's image id does not identify a scan:

- It is the volume's name, and Slicer names every patient's DICOM series alike, such as `3: t2_tse_tra`.
- It is fixed when the volume is loaded. After a rename, the plugin uploads under the new name and then requests the
  old one. It ignores the id in the response to an upload.
- The plugin uploads a volume only once, and all Slicer windows have the same `client_id` by default.

The resolver therefore records the content hash of each scan that a client opens under an id. It raises `InputError`
for a request that could refer to several scans.
"""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from clms_monai.errors import InputError
from clms_monai.io import Case, write_json
from clms_monai.runtime.hashing import compute_fingerprint
from clms_monai.server.studies import Studies, is_on_case_grid
from clms_monai.server.temporary_storage import TemporaryStorage

_RELOAD_FOR_RUN = "Close the scene, load the scan again, and press Run without renaming it."
_RELOAD_FOR_SUBMIT = (
    "Nothing was stored. Export the mask to a file, close the scene, load the scan again, import the mask with "
    "Import Label, and press Submit Label without pressing Run."
)


class ClientState(BaseModel):
    """The scans that one `client_id` has opened. Ids are stored as hashes (keys), because they can name a patient.

    Attributes:
        scans: id key -> content hash -> case id among the studies, or None for an upload. The newest scan is last.
        new_keys: the keys under which a scan was opened, with no request since.
        unclaimed_upload: the content hash of the last upload, until a request has referred to it.
    """

    scans: dict[str, dict[str, str | None]] = {}
    new_keys: list[str] = []
    unclaimed_upload: str | None = None

    def add_scan(self, key: str, content_hash: str, case_id: str | None) -> None:
        scans = self.scans.setdefault(key, {})
        scans.pop(content_hash, None)
        scans[content_hash] = case_id


_CLIENT_STATES = TypeAdapter(dict[str, ClientState])


@dataclass(frozen=True)
class Candidate:
    """A scan that a request may refer to. `case_id` is None for an upload that is not among the studies."""

    content_hash: str
    case_id: str | None


class ScanResolver:
    """Maps (`client_id`, `image_id`) to a scan. The state is stored, because a Slicer scene can outlive the server."""

    def __init__(self, studies: Studies, storage: TemporaryStorage) -> None:
        self._studies = studies
        self._storage = storage
        self._state_path = studies.run_directory / "clients.json"
        self._clients: dict[str, ClientState] = {}
        if self._state_path.exists():
            try:
                self._clients = _CLIENT_STATES.validate_json(self._state_path.read_bytes())
            except ValidationError as error:
                raise InputError(f"{self._state_path}: is damaged. Close all Slicer scenes and delete it.") from error

    def open_upload(self, client_id: object, image_id: str, upload_path: Path) -> None:
        """Move an uploaded scan to temporary storage, and record it under `image_id`."""
        content_hash = self._storage.add_scan(upload_path)
        self._record_opened_scan(client_id, image_id, Candidate(content_hash, None))

    def open_study(self, client_id: object, case_id: str) -> None:
        """Record that Next Sample has sent the study `case_id` to the client."""
        self._record_opened_scan(client_id, case_id, Candidate(self._studies.get_content_hash(case_id), case_id))

    def resolve_scan(self, client_id: object, image_id: object) -> Case:
        """Return the scan of an inference request."""
        candidates = self._list_candidates(client_id, image_id)
        if len(candidates) > 1:
            raise InputError(f"{_describe_ambiguity(image_id)} {_RELOAD_FOR_RUN}")
        case = self._find_case(candidates[0])
        if case is None:
            raise InputError(f"{_describe_expiry(image_id)} {_RELOAD_FOR_RUN}")
        self._record_request(client_id, image_id, candidates[0])
        return case

    def submit_mask(self, client_id: object, image_id: str, mask_path: Path, segment_names: list[str]) -> str:
        """Store a submitted mask as the correction of its scan, and return that scan's case id."""
        candidate, case = self._select_for_mask(self._list_candidates(client_id, image_id), image_id, mask_path)
        if candidate.case_id is None:
            case_id = self._studies.add_corrected_upload(case, image_id, mask_path, segment_names)
        else:
            case_id = candidate.case_id
            self._studies.save_correction(case_id, mask_path, segment_names)
        self._record_request(client_id, image_id, Candidate(candidate.content_hash, case_id))
        return case_id

    def _get_client(self, client_id: object) -> ClientState:
        return self._clients.setdefault(compute_fingerprint(client_id), ClientState())

    def _save_state(self) -> None:
        write_json(self._state_path, _CLIENT_STATES.dump_python(self._clients))

    def _record_opened_scan(self, client_id: object, image_id: str, scan: Candidate) -> None:
        client = self._get_client(client_id)
        key = compute_fingerprint(image_id)
        client.add_scan(key, scan.content_hash, scan.case_id)
        if key not in client.new_keys:
            client.new_keys.append(key)
        client.unclaimed_upload = scan.content_hash if scan.case_id is None else None
        self._save_state()

    def _record_request(self, client_id: object, image_id: object, scan: Candidate) -> None:
        client = self._get_client(client_id)
        key = compute_fingerprint(image_id)
        client.scans.setdefault(key, {})[scan.content_hash] = scan.case_id
        if key in client.new_keys:
            client.new_keys.remove(key)
        if client.unclaimed_upload == scan.content_hash:
            client.unclaimed_upload = None
        self._save_state()

    def _list_candidates(self, client_id: object, image_id: object) -> list[Candidate]:
        """Return the scans that `image_id` may refer to, the newest last. There is at least one."""
        client = self._get_client(client_id)
        key = compute_fingerprint(image_id)
        candidates = [Candidate(*item) for item in client.scans.get(key, {}).items()]
        if key in client.new_keys:
            # This is the request that the plugin sends after it has opened the scan.
            candidates = candidates[-1:]
        is_study = isinstance(image_id, str) and image_id in self._studies.cases
        if not candidates and (is_study or client.unclaimed_upload is None):
            case = self._studies.get_case(image_id)
            candidates = [Candidate(self._studies.get_content_hash(case.id), case.id)]
        content_hashes = [candidate.content_hash for candidate in candidates]
        if client.unclaimed_upload is not None and client.unclaimed_upload not in content_hashes:
            # The volume may have been renamed before its upload.
            candidates.append(Candidate(client.unclaimed_upload, None))
        return candidates

    def _find_case(self, candidate: Candidate) -> Case | None:
        """Return None if the upload has been deleted, or if the study now has other content."""
        if candidate.case_id is None:
            path = self._storage.find_scan(candidate.content_hash)
            return self._studies.create_upload_case(path) if path else None
        if candidate.case_id not in self._studies.cases:
            return None
        if self._studies.get_content_hash(candidate.case_id) != candidate.content_hash:
            return None
        return self._studies.get_case(candidate.case_id)

    def _select_for_mask(self, candidates: list[Candidate], image_id: str, mask_path: Path) -> tuple[Candidate, Case]:
        """Select the only candidate on the mask's grid, or else the only such candidate without a correction."""
        cases = {candidate: case for candidate in candidates if (case := self._find_case(candidate))}
        newest = candidates[-1]
        if newest not in cases:
            raise InputError(f"{_describe_expiry(image_id)} {_RELOAD_FOR_SUBMIT}")
        if len(candidates) == 1:
            return newest, cases[newest]
        matches = [candidate for candidate, case in cases.items() if is_on_case_grid(mask_path, case)]
        if not matches:
            return newest, cases[newest]  # reading the mask raises the error that describes both grids
        if len(matches) > 1 or (matches != [newest] and len(cases) < len(candidates)):
            # An expired scan may have had the same grid, so an older scan's correction is not replaced either.
            matches = [candidate for candidate in matches if not self._has_correction(candidate)]
        if len(matches) != 1:
            raise InputError(f"{_describe_ambiguity(image_id)} {_RELOAD_FOR_SUBMIT}")
        return matches[0], cases[matches[0]]

    def _has_correction(self, candidate: Candidate) -> bool:
        return candidate.case_id is not None and self._studies.find_correction(candidate.case_id) is not None


def _describe_ambiguity(image_id: object) -> str:
    return f"The id {image_id!r} may refer to several scans, and Slicer has not sent the scan with this request."


def _describe_expiry(image_id: object) -> str:
    return f"The server no longer has the scan that was opened as {image_id!r}."
