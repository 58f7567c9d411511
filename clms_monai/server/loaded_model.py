"""A model that stays in memory between requests."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any, cast

import SimpleITK as sitk  # noqa: N813

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.config.commands import predict
from clms_monai.evaluation.mask_directory import RECORD_FILE_NAME
from clms_monai.io import Case
from clms_monai.io.formats.itk import create_reader, write_itk_image
from clms_monai.server.studies import write_unlabelled_manifest
from clms_monai.workflows.predict import Prediction

_RESULT_KEYS = ("quality", "state", "state_from", "foreground")


class LoadedModel:
    """The workflow of `clms predict`, built once and run on one case at a time."""

    def __init__(self, path: Path, device: str | None) -> None:
        self.path = path
        self._class_values = ModelFolder(path).metadata.class_values
        # This `run` makes the config return its workflow without running it. `segment_case` sets data and output.
        workflow = predict(
            model=path, data=path, output=path, format="nrrd", report=False, device=device, run=["$@evaluator"]
        )
        self._workflow = cast(Prediction, workflow)
        for state in self._workflow.router.states.values():
            self._workflow.router.get_model(state)

    def segment_case(self, case: Case, mask_path: Path | None = None) -> dict[str, Any]:
        """Segment `case`, write its mask to the NRRD file `mask_path` if given, and return its review list row."""
        with tempfile.TemporaryDirectory() as directory:
            workflow = copy.copy(self._workflow)
            workflow.data = write_unlabelled_manifest(Path(directory, "case.csv"), [case])
            workflow.output = Path(directory, "masks")
            record = json.loads((workflow.run() / RECORD_FILE_NAME).read_bytes())
            (entry,) = record["cases"].values()
            if mask_path:
                (workflow.output / entry["file"]).rename(mask_path)
        if mask_path and self._class_values:
            # Slicer assigns the values 1, 2, 3… to the classes in order.
            class_indices = {value: index for index, value in enumerate(self._class_values, start=1)}
            mask = create_reader(mask_path).Execute()
            write_itk_image(mask_path, sitk.ChangeLabel(mask, class_indices))
        return {key: entry[key] for key in _RESULT_KEYS}
