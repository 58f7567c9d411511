"""`train`: labelled scans in, a model directory out."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from clms_monai.bundle.config_items import build_components
from clms_monai.bundle.metadata import NEWEST_WEIGHTS, ModelDescription, SourceSummary
from clms_monai.bundle.tasks import is_shipped_bundle, list_shipped_bundles, read_bundle_config
from clms_monai.bundle.writer import create_model_metadata, create_site_entry, save_model
from clms_monai.data.planning import validate_axis_values
from clms_monai.data.scan import Scan
from clms_monai.engine.training import TrainingResult, train_on_scans, validate_classes_present
from clms_monai.errors import InputError
from clms_monai.interop.monai_bundle.steps import flatten_transforms
from clms_monai.io.discovery.diagnoses import read_diagnoses
from clms_monai.io.tensors import copy_weights
from clms_monai.methods.base import Method
from clms_monai.models.model import SegmentationModel
from clms_monai.models.routing import compute_site_signature
from clms_monai.networks.imagenet import load_imagenet_weights
from clms_monai.redaction import get_logger
from clms_monai.runtime.hashing import compute_fingerprint
from clms_monai.runtime.seeding import seeded_rng
from clms_monai.transforms.augment import RandomGeometry
from clms_monai.transforms.load import LoadScand
from clms_monai.workflows.class_settings import ClassSettings, derive_class_settings
from clms_monai.workflows.classifier import ClassifierTraining, Diagnoses
from clms_monai.workflows.cohort import Cohort
from clms_monai.workflows.memory_advice import LOWER_BATCH_SIZE
from clms_monai.workflows.network_definition import build_network, probe_activation
from clms_monai.workflows.output_guard import is_finished
from clms_monai.workflows.runner import Runner
from clms_monai.workflows.scan_loading import ScanLoader, list_scan_tensors

logger = get_logger(__name__)

_CLASSIFIER_WEIGHTS = "models/classifier.pt"


class _Split(NamedTuple):
    """The scans of one split that have a label, and those that have a diagnosis."""

    labelled: list[Scan]
    diagnoses: Diagnoses


@dataclass(kw_only=True)
class SourceTraining:
    """Trains the network in `definitions` and writes a model directory. With a `val` split, the best weights are kept.

    Args:
        definitions: the config's `size`, `network_def` and `preprocessing`, as JSON. The bundle's inference.json adds
            the inferer and post-processing; in 3D, its inference_3d.json does. The model is built from these, so that
            what is stored is what was trained.
        facts: the `task`, `preset`, `recipe`, the side of a 2D training patch as `window`, and the allowed `flips`.
        spatial_dims: 2 if `size` is the side of the network's input, or 3 if it is [rows, columns, slices].
        settings: the method's config, as JSON.
        size_priors: for the methods with size priors, `areas` in mm² or `shares` of a slice, by class name. They are
            stored if they name all `classes`.
        classifier: trained after the network, if the manifest has a `plus` column.
        explicit_flips: keep `facts["flips"]` for any classes. Otherwise, with classes other than the task's own, the
            task's default flips are restricted to those that the labels allow.
    """

    bundle_root: Path
    cohort: Cohort
    method: Method
    runner: Runner
    definitions: dict[str, Any]
    facts: dict[str, Any]
    settings: dict[str, Any]
    classes: list[str]
    spatial_dims: int = 2
    label_map: Any = None
    pretrained: bool | Path = True
    size_priors: dict[str, dict[str, float]] | None = None
    classifier: ClassifierTraining | None = None
    explicit_flips: bool = False

    def run(self) -> Path:
        memory_remedies = [LOWER_BATCH_SIZE] if self.method.batch_size > 1 else []
        if self.facts["preset"] == "full":
            memory_remedies.append("set preset=compact")
        with self.runner.open_output(memory_remedies):
            self._train_and_save()
        return self.runner.output

    def _train_and_save(self) -> None:
        inference = {**self._read_inference_config(self.bundle_root), **self.definitions}
        with seeded_rng(self.runner.seed):
            network = build_network(inference, self.spatial_dims)
        uses_imagenet = load_imagenet_weights(network, self.pretrained)
        description = self._describe_model(network, inference)
        training, validation = self._load_splits(self._create_model(network, description, inference))
        description = self._apply_class_settings(description, inference, training.labelled)
        model = self._create_model(network, description, inference)

        run_fingerprint = self._compute_run_fingerprint(model, description, inference, [training, validation])
        if is_finished(self.runner.output, run_fingerprint):
            logger.info("%s already holds this model.", self.runner.output)
            return
        run_settings = self.runner.create_settings(run_fingerprint)
        result = train_on_scans(
            model, training.labelled, self.method, run_settings, validation_scans=validation.labelled
        )
        record = description.model_dump()
        record["summary"] = SourceSummary.from_statistics(result.model.spec.source_statistics).model_dump()
        weights: dict[str, Any] = {NEWEST_WEIGHTS: copy_weights(result.model.network)}
        if self.classifier and training.diagnoses:
            classifier_settings = self.runner.create_settings(f"{run_fingerprint}-classifier")
            classifier, entry = self.classifier.train_classifier(
                result.model, training.diagnoses, validation.diagnoses, classifier_settings
            )
            record["classifier"] = {**entry, "weights": _CLASSIFIER_WEIGHTS}
            weights[_CLASSIFIER_WEIGHTS] = copy_weights(classifier)
        record["job"] = run_fingerprint
        record["own_bundle"] = not is_shipped_bundle(self.bundle_root)
        record["sites"] = [self._create_source_site(result, training.labelled, uses_imagenet)]
        bundle_metadata = create_model_metadata(
            self.bundle_root,
            self.classes,
            input_shape=[description.in_channels, *self._get_input_shape()],
            out_channels=model.spec.out_channels,
        )
        save_model(
            self.runner.output,
            record=record,
            configs={"inference.json": inference, "metadata.json": bundle_metadata},
            weights=weights,
            copy_from=self.bundle_root,
        )
        self.runner.delete_checkpoints(run_fingerprint)
        logger.info("%s Model: %s", result.outcome, self.runner.output)

    @property
    def site_names(self) -> list[str]:
        return self.cohort.sites or ["source"]

    def _read_inference_config(self, bundle: Path) -> dict[str, Any]:
        config = read_bundle_config(bundle, "inference.json")
        if self.spatial_dims == 3:
            overlay = read_bundle_config(bundle, "inference_3d.json")
            overlay.pop("_desc_", None)
            config |= overlay
        return config

    def _get_input_shape(self) -> list[int]:
        """Return the spatial shape of the network's input in inference."""
        size = self.definitions["size"]
        if self.spatial_dims == 2:
            return [size, size]
        validate_axis_values("size", size, int)
        return list(size)

    def _get_patch_size(self, window: int | None) -> list[int]:
        return [min(window or side, side) for side in self._get_input_shape()]

    def _describe_model(self, network: nn.Module, inference: dict[str, Any]) -> ModelDescription:
        """Return the model's description. Raises `InputError` if `network` does not fit the patch or the classes."""
        in_channels = self._count_scan_channels(inference)
        patch_size = self._get_patch_size(self.facts["window"])
        # Inference is probed too, so that a network with a fixed input size does not fail only after training.
        activation = probe_activation(network, [patch_size, self._get_input_shape()], in_channels, self.classes)
        return ModelDescription(
            task=self.facts["task"],
            preset=self.facts["preset"],
            recipe=self.facts["recipe"],
            classes=self.classes,
            label_map=self.label_map,
            spatial_dims=self.spatial_dims,
            in_channels=in_channels,
            activation=activation,
            patch_size=list(patch_size),
            intensity_range="unit",
            flips=self.facts["flips"],
            summary=SourceSummary(priors=self._select_size_priors()),
        )

    def _count_scan_channels(self, inference: dict[str, Any]) -> int:
        """Return the number of channels that the preprocessing loads; without a `LoadScand`, that of the scans."""
        steps = flatten_transforms(build_components(inference).preprocessing)
        channels = next((step.channels for step in steps if isinstance(step, LoadScand)), None)
        return channels or self.cohort.sequences

    def _create_model(
        self, network: nn.Module, description: ModelDescription, inference: dict[str, Any]
    ) -> SegmentationModel:
        components = build_components(inference, batch_size=self.method.batch_size)
        return SegmentationModel(network, description.to_spec(inference["size"]), **components._asdict())

    def _load_splits(self, model: SegmentationModel) -> tuple[_Split, _Split]:
        cases = [*self.cohort.train, *self.cohort.val]
        self.cohort.log_selection(cases, "training and validation")
        diagnoses = read_diagnoses(cases, self.cohort.data) if self.classifier else {}
        loader = ScanLoader(model, self.runner.cache)
        scans = loader.load_labelled(cases, label_map=self.label_map, may_lack_labels=diagnoses)
        training, validation = (
            _Split(
                labelled=[scan for scan in split_scans if scan.label is not None],
                diagnoses={scan: diagnoses[scan.case] for scan in split_scans if scan.case in diagnoses},
            )
            for split_scans in (scans[: len(self.cohort.train)], scans[len(self.cohort.train) :])
        )
        try:
            validate_classes_present(training.labelled, self.classes)
        except InputError as error:
            raise InputError(f"{self.cohort.data}: {error}") from error
        if self.classifier and diagnoses:
            self.classifier.validate_diagnoses(training.diagnoses, self.cohort.data)
        return training, validation

    def _compute_run_fingerprint(
        self, model: SegmentationModel, description: ModelDescription, inference: dict[str, Any], splits: list[_Split]
    ) -> str:
        settings = [description.model_dump(), inference, self.settings, self.site_names, self.runner.seed]
        tensors = list(model.state_dict().values())
        for split in splits:
            settings.append([len(split.labelled), list(split.diagnoses.values())])
            tensors += list_scan_tensors(split.labelled, list(split.diagnoses))
        return compute_fingerprint([settings, self.classifier], tensors)

    def _create_source_site(self, result: TrainingResult, scans: list[Scan], uses_imagenet: bool) -> dict[str, Any]:
        return create_site_entry(
            self.site_names,
            method="train",
            cases=len(scans),
            outcome=result.outcome,
            seed=self.runner.seed,
            settings={**self.settings, "imagenet": uses_imagenet},
            signature=compute_site_signature(result.model, scans),
        )

    def _apply_class_settings(
        self, description: ModelDescription, inference: dict[str, Any], scans: list[Scan]
    ) -> ModelDescription:
        """Fit `inference`, the method and the returned description to the classes, if they are not the task's own."""
        task_bundle = list_shipped_bundles().get(description.task, self.bundle_root)
        task_config = read_bundle_config(task_bundle, "train.json")
        if list(self.classes) != task_config["classes"]:
            geometry = getattr(self.method, "geometry", None)
            if not isinstance(geometry, RandomGeometry) or list(geometry.flips) != description.flips:
                geometry = None  # absent, or configured independently of the task's flips
            configured = ClassSettings(
                flips=description.flips,
                degrees=geometry.degrees if geometry else None,
                window=self.facts["window"],
                postprocessing=inference["postprocessing"],
            )
            defaults = ClassSettings(
                flips=task_config["flips"],
                degrees=task_config["method_def"].get("geometry", {}).get("degrees"),
                window=task_config["presets"].get(description.preset, {}).get("window"),
                postprocessing=self._read_inference_config(task_bundle)["postprocessing"],
            )
            labels = (scan.label for scan in scans if scan.label is not None)
            size = inference["size"] if self.spatial_dims == 2 else None
            settings = derive_class_settings(
                configured, defaults, labels, self.classes, size=size, explicit_flips=self.explicit_flips
            )
            patch_size = self._get_patch_size(settings.window)
            description = description.model_copy(update={"flips": settings.flips, "patch_size": patch_size})
            inference["postprocessing"] = settings.postprocessing
            if geometry:
                changes: dict[str, Any] = {"flips": settings.flips, "degrees": settings.degrees}
                self.method.geometry = replace(geometry, **changes)  # type: ignore[assignment]
                self.settings.get("method_def", {}).get("geometry", {}).update(changes)
        # A flip that training leaves out would swap left and right structures in inference.
        inferer = inference["inferer"]
        if "flips" in inferer:
            inferer["flips"] = [axes for axes in inferer["flips"] if set(axes) <= set(description.flips)]
        return description

    def _select_size_priors(self) -> dict[str, list[float]]:
        return {
            unit: [sizes[name] for name in self.classes]
            for unit, sizes in (self.size_priors or {}).items()
            if sizes.keys() >= set(self.classes)
        }
