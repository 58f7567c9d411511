"""The adapter from MONAI Label's `Datastore` interface, which fixes the method names, to the studies."""

from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk  # noqa: N813
from pydantic import BaseModel, ValidationError

from clms_monai.errors import InputError
from clms_monai.io import read_case
from clms_monai.io.formats.itk import write_itk_image
from clms_monai.io.geometry import LPS_TO_RAS, Grid
from clms_monai.server.scan_resolver import ScanResolver
from clms_monai.server.studies import Studies
from clms_monai.server.temporary_storage import TemporaryStorage

_FINAL_TAG = "final"  # MONAI Label's tag for a submitted mask


class _Segment(BaseModel):
    name: str


class _LabelParameters(BaseModel):
    """The `params` of Submit Label. The mask's values follow the order of `label_info`, and not its `idx` fields."""

    client_id: Any = None
    label_info: list[_Segment] | None = None


class Datastore:
    """The part of MONAI Label's `Datastore` that the open routes call."""

    def __init__(self, studies: Studies, storage: TemporaryStorage) -> None:
        self.studies = studies
        self.storage = storage
        self.resolver = ScanResolver(studies, storage)

    def status(self) -> dict[str, Any]:
        corrected_count = len(self.datalist())
        return {
            "total": len(self.studies.cases),
            "completed": corrected_count,
            "label_tags": {_FINAL_TAG: corrected_count},
        }

    def datalist(self) -> list[dict[str, str]]:
        corrected_ids = filter(self.studies.find_correction, self.studies.cases)
        return [{"image": case_id, "label": case_id} for case_id in corrected_ids]

    def json(self) -> dict[str, Any]:
        objects: dict[str, Any] = {case_id: {"image": {"info": {}}, "labels": {}} for case_id in self.studies.cases}
        for row in self.datalist():
            objects[row["image"]]["labels"][_FINAL_TAG] = {"info": {}}
        return {"objects": objects}

    def get_image_uri(self, case_id: str) -> str:
        """Write the scan as the model reads it to an NRRD file. Slicer might read the original onto another grid."""
        scan = read_case(self.studies.get_case(case_id))
        grid = Grid.from_image(scan)
        voxels = scan.numpy().reshape(-1, *grid.shape_3d)
        is_rgb = scan.ndim == 3 and len(scan) == 3
        if not is_rgb:
            voxels = voxels[0]
        elif voxels.max() < 256:
            voxels = voxels.astype(np.uint8)
        image = sitk.GetImageFromArray(voxels.T, isVector=is_rgb)
        if grid.spacing_known:
            affine = LPS_TO_RAS @ grid.affine
            image.SetSpacing(grid.spacing.tolist())
            image.SetDirection((affine[:3, :3] / grid.spacing).ravel().tolist())
            image.SetOrigin(affine[:3, 3].tolist())
        path = self.storage.create_path(".nrrd")
        write_itk_image(path, image)
        return str(path)

    def get_image_info(self, case_id: str) -> dict[str, Any]:
        return {"PatientID": case_id}  # Slicer uses this field as the volume's name

    def update_image_info(self, case_id: str, info: dict[str, Any]) -> None:
        """Discard MONAI Label's record of when a case was offered. `ReviewQueue` counts the offers itself."""

    def add_image(self, image_id: str, file: str, info: object) -> str:
        """Store an upload temporarily. Run sends the same request as the upload button, so neither adds a study."""
        if not isinstance(info, dict):
            raise InputError("params: must be a JSON object.")
        self.resolver.open_upload(info.get("client_id"), image_id, Path(file))
        return image_id

    def get_label_uri(self, case_id: str, tag: str) -> str:
        path = self.studies.find_verified_correction(self.studies.get_case(case_id).id)
        return str(path) if path and tag == _FINAL_TAG else ""

    def save_label(self, image_id: str, file: str, tag: str, info: object) -> str:
        """Store a submitted mask, and return the case id of its scan."""
        if tag != _FINAL_TAG:
            raise InputError(f"Only submitted masks are stored: expected the tag {_FINAL_TAG!r}, got {tag!r}.")
        try:
            parameters = _LabelParameters.model_validate(info)
        except ValidationError:
            raise InputError("label_info: must be a list of segments, each with a name.") from None
        segment_names = [segment.name for segment in parameters.label_info or []]
        return self.resolver.submit_mask(parameters.client_id, image_id, Path(file), segment_names)
