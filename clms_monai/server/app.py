"""The MONAI Label app and its tasks. They read the scan and the client id from a request, and no setting."""

from pathlib import Path
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask

import clms_monai
from clms_monai.errors import create_unknown_name_error
from clms_monai.io.writing import hash_file
from clms_monai.server.adaptation import AdaptationRun
from clms_monai.server.confinement import validate_upload
from clms_monai.server.datastore import Datastore
from clms_monai.server.model_store import ModelStore
from clms_monai.server.review_queue import ReviewQueue
from clms_monai.server.sessions import Sessions
from clms_monai.server.studies import Studies
from clms_monai.server.temporary_storage import TemporaryStorage

MODEL_NAME = "clms"
STRATEGY_NAME = "review"


class SegmentationTask(InferTask):
    """Segments the scan of a request with the current model."""

    def __init__(self, models: ModelStore, datastore: Datastore) -> None:
        labels = {name: value for value, name in enumerate(datastore.studies.class_names, start=1)}
        super().__init__(InferType.SEGMENTATION, labels, 3, "The mask that clms predict writes")
        self._models = models
        self._datastore = datastore

    def info(self) -> dict[str, Any]:
        return {**super().info(), "folder": str(self._models.current.path)}

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        storage = self._datastore.storage
        # MONAI Label replaces `image` by a path if the request has a file or a session.
        if storage.contains_file(request["image"]):
            upload_path = Path(request["image"])
            validate_upload(upload_path)
            case = self._datastore.studies.create_upload_case(upload_path)
        else:
            case = self._datastore.resolver.resolve_scan(request.get("client_id"), request["image"])
        model = self._models.current
        mask_path = storage.create_path(".nrrd")
        result = model.segment_case(case, mask_path)
        return str(mask_path), {**result, "label_names": self.labels, "folder": str(model.path)}


class AdaptationTask(TrainTask):
    """Starts an adaptation, and returns without waiting for it."""

    def __init__(self, models: ModelStore) -> None:
        super().__init__("Adapts to all the studies, with the submitted masks as labels")
        self._models = models
        self.run: AdaptationRun | None = None

    def stats(self) -> dict[str, Any]:
        """Report steps as epochs, which is the unit of Slicer's progress bar."""
        if self.run is None:
            return {}
        step, total_steps = self.run.get_progress()
        return {"epoch": step, "total_epochs": total_steps}

    def stop_run(self) -> dict[str, Any] | None:
        """Stop the running adaptation and return its status, or return None if none is running."""
        if self.run is None or not self.run.is_running:
            return None
        self.run.stop()
        return self.run.task

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        if self.run and self.run.is_running:
            raise HTTPException(429, "An adaptation is running. Wait for it, or stop it.")
        self.run = AdaptationRun(self._models, datastore.studies)
        return self.run.task


class LowestConfidenceStrategy(Strategy):
    """Selects the case of Next Sample."""

    def __init__(self, models: ModelStore) -> None:
        super().__init__("The scan without a submitted mask that has the lowest review score")
        self._models = models
        self._queue: ReviewQueue | None = None

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        model = self._models.current
        if self._queue is None or self._queue.model is not model:
            self._queue = ReviewQueue(model, datastore.studies)
        sample = self._queue.select_next_case()
        if sample is None:
            return {}
        datastore.resolver.open_study(request.get("client_id"), sample["id"])
        checksum = hash_file(Path(datastore.get_image_uri(sample["id"])))
        # Slicer caches downloads by file name, so the name must depend on the content.
        return {**sample, "name": f"{checksum[:16]}.nrrd", "checksum": f"SHA256:{checksum}"}


class App(MONAILabelApp):
    """An app with one model, one trainer and one strategy. Method names are MONAI Label's interface."""

    def __init__(self, models: ModelStore, studies: Studies, storage: TemporaryStorage) -> None:
        self.storage = storage
        self.adaptation_task = AdaptationTask(models)
        self._study_datastore = Datastore(studies, storage)
        self._segmentation_task = SegmentationTask(models, self._study_datastore)
        self._review_strategy = LowestConfidenceStrategy(models)
        super().__init__(
            app_dir=str(studies.run_directory),
            studies=str(studies.directory),
            conf={},
            name="clms-monai",
            description="Source-free adaptation. For research; not a medical device.",
            version=clms_monai.__version__,
            labels=studies.class_names,
        )

    def init_datastore(self) -> Datastore:
        return self._study_datastore

    def init_infers(self) -> dict[str, InferTask]:
        return {MODEL_NAME: self._segmentation_task}

    def init_trainers(self) -> dict[str, TrainTask]:
        return {MODEL_NAME: self.adaptation_task}

    def init_strategies(self) -> dict[str, Strategy]:
        return {STRATEGY_NAME: self._review_strategy}

    def sessions(self) -> Sessions:
        return Sessions(self.storage)

    def infer(self, request: dict[str, Any], datastore: object = None) -> dict[str, Any]:
        """Replace the base method, which accepts any path as a scan and can store its result as a label."""
        _validate_name("model", request["model"], MODEL_NAME)
        mask_path, parameters = self._segmentation_task(request)
        return {"file": mask_path, "params": parameters}

    def train(self, request: dict[str, Any]) -> dict[str, Any]:
        _validate_name("model", request["model"], MODEL_NAME)
        return self.adaptation_task(request, self._study_datastore)

    def next_sample(self, request: dict[str, Any]) -> dict[str, Any]:
        """Replace the base method, which adds a path that Slicer would open instead of the download."""
        _validate_name("strategy", request["strategy"], STRATEGY_NAME)
        return self._review_strategy(request, self._study_datastore)


def _validate_name(category: str, name: object, expected_name: str) -> None:
    if name != expected_name:
        raise create_unknown_name_error(category, name, [expected_name])
