"""Training a model on labelled scans."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from clms_monai.data.scan import Scan
from clms_monai.engine.normalisation import normalise_intensities
from clms_monai.engine.running import RunSettings, create_sampler, create_trainer, run_trainer
from clms_monai.errors import InputError
from clms_monai.methods.base import Context, Method
from clms_monai.models.intensity import IDENTITY
from clms_monai.models.model import SegmentationModel
from clms_monai.models.source_statistics import measure_source_statistics
from clms_monai.redaction import get_logger
from clms_monai.selection.selector import CandidateSelector
from clms_monai.selection.validators import DiceValidator

logger = get_logger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """The trained `model`, and a sentence that says which step was kept."""

    model: SegmentationModel
    outcome: str


def train_on_scans(
    model: SegmentationModel,
    scans: Sequence[Scan],
    method: Method,
    settings: RunSettings,
    *,
    validation_scans: Sequence[Scan] = (),
) -> TrainingResult:
    """Train a copy of `model` on labelled `scans`. With `validation_scans`, the weights with the best Dice are kept."""
    validate_classes_present(scans, model.spec.class_names)
    spec = replace(model.spec, source_statistics=measure_source_statistics(scans, model.spec))
    model = copy.deepcopy(model.replace(spec=spec))
    model, (scans, validation_scans) = normalise_intensities(model, [scans, validation_scans], settings.cache)
    sampler = create_sampler(spec, scans, settings.device)
    logger.info(
        "Training on %d cases (%d slices), validating on %d.", len(scans), len(sampler.indices), len(validation_scans)
    )
    selector = CandidateSelector(DiceValidator(validation_scans)) if validation_scans else None
    trainer = create_trainer(method, Context(initial_model=model, scans=sampler), settings, selector)
    run_trainer(trainer)
    trained_model = method.result().eval()
    outcome = f"The last of {trainer.step} steps was kept."
    if selector is not None:
        trained_model.load_state_dict(selector.best_weights)
        outcome = "Step {step} had the best validation Dice, {score:.3f}.".format(**selector.best_candidate)
    return TrainingResult(trained_model.rescale_input(IDENTITY), outcome)


def validate_classes_present(scans: Sequence[Scan], class_names: Sequence[str]) -> None:
    """Raise `InputError` for a class that occurs in no label of `scans`."""
    for class_index, name in enumerate(class_names, start=1):
        if not any(scan.label is not None and class_index in scan.label for scan in scans):
            raise InputError(f"No training label contains the value {class_index} ({name}).")
