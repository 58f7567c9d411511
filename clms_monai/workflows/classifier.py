"""A model's classifier, which is trained once at the source site on the model's own masks."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clms_monai.bundle.config_items import build_item
from clms_monai.data.sampler import PatchSampler
from clms_monai.data.scan import Scan
from clms_monai.engine.running import RunSettings, create_trainer, run_trainer
from clms_monai.errors import InputError
from clms_monai.evaluation.roc import find_optimal_threshold
from clms_monai.methods.base import Context
from clms_monai.methods.mask_classification import MaskClassification, classify_masks
from clms_monai.models.model import SegmentationModel
from clms_monai.redaction import get_logger
from clms_monai.runtime.seeding import seeded_rng
from clms_monai.transforms.class_maps import to_foreground_masks

logger = get_logger(__name__)

Diagnoses = Mapping[Scan, bool]
_MIN_VALIDATION_COUNT = 5  # of each diagnosis, for the validation split to set the threshold


def create_classifier_input(labels: Tensor, class_count: int) -> Tensor:
    """Return boolean masks (K, rows, columns, 1) of `labels` (1, rows, columns, 1).

    The classifier reads masks and not probabilities, which adaptation sharpens whether or not the masks change.
    """
    return to_foreground_masks(labels[0], class_count)


@dataclass(kw_only=True)
class ClassifierTraining:
    """The settings for training a classifier on the manifest's `plus` column.

    Args:
        network: the classifier's config, as JSON.
        window: the side of the patches that it is trained on. In prediction its input is the whole mask.
    """

    network: dict[str, Any]
    window: int
    steps: int
    batch_size: int
    lr: float

    def validate_diagnoses(self, diagnoses: Diagnoses, data: object) -> None:
        """Raise `InputError`, which names `data`, unless the training `diagnoses` can train a classifier."""
        if len(set(diagnoses.values())) < 2:
            raise InputError(f"{data}: a classifier needs training images with plus 1 and with plus 0.")
        for scan in diagnoses:
            if scan.slice_count > 1:
                raise InputError(f"{data}: case {scan.case} is a volume, and the plus column is for 2D images.")

    def train_classifier(
        self, model: SegmentationModel, training: Diagnoses, validation: Diagnoses, settings: RunSettings
    ) -> tuple[nn.Module, dict[str, Any]]:
        """Train on the masks of `model`. Return the classifier, and its entry in the model's metadata."""
        logger.info("Training the classifier on the masks of %d images.", len(training))
        validation_diagnoses = list(validation.values())
        has_enough_validation = min(map(validation_diagnoses.count, (False, True))) >= _MIN_VALIDATION_COUNT
        calibration = validation if has_enough_validation else training
        mask_scans = {scan: self._predict_mask_scan(model, scan, settings) for scan in {**training, **calibration}}
        with seeded_rng(settings.seed):
            classifier = build_item({"network": self.network}, "network")
        method = MaskClassification(
            classifier, list(training.values()), steps=self.steps, batch_size=self.batch_size, lr=self.lr
        )
        patch_side = min(self.window, model.spec.inference_size or self.window)
        training_scans = [mask_scans[scan] for scan in training]
        sampler = PatchSampler(training_scans, patch_size=(patch_side, patch_side), device=settings.device)
        run_trainer(create_trainer(method, Context(initial_model=model, scans=sampler), settings))
        scores = np.array([classify_masks(classifier, mask_scans[scan].image > 0) for scan in calibration])
        return classifier, {
            "module": self.network,
            "threshold": find_optimal_threshold(np.array(list(calibration.values())), scores),
            "threshold_from": "val" if has_enough_validation else "train",
            "cases": len(training),
            "settings": {key: value for key, value in asdict(self).items() if key != "network"},
        }

    def _predict_mask_scan(self, model: SegmentationModel, scan: Scan, settings: RunSettings) -> Scan:
        """Return `scan` with its predicted masks, as -1 and 1, for its image."""
        masks = create_classifier_input(model.postprocess(model.infer(scan.image)), model.spec.class_count)
        return replace(scan, image=settings.cache.store_tensor(2 * masks.to(torch.int8) - 1))
