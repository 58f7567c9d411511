"""Training and adaptation in memory: from tensors to a model. No file is read or written."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from clms_monai.data.scan import Scan
from clms_monai.engine.adaptation import AdaptationInputs, AdaptationResult, adapt_to_scans
from clms_monai.engine.progress import ProgressLogger
from clms_monai.engine.running import RunSettings
from clms_monai.engine.training import train_on_scans
from clms_monai.errors import InputError, NotApplicableError
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.methods import get_method_class
from clms_monai.methods.base import Method
from clms_monai.models.model import SegmentationModel
from clms_monai.runtime.devices import select_device
from clms_monai.runtime.distributed import ignore_process_group
from clms_monai.selection.judge import Judge

# An image (C, *spatial), or a dictionary with `image` and optionally `label`, as a MONAI `Dataset` returns it.
Sample = Tensor | Mapping[str, Any]


@ignore_process_group()
def train_model(
    model: SegmentationModel,
    images: Iterable[Sample],
    labels: Sequence[Tensor] | None = None,
    *,
    validation_data: Iterable[Mapping[str, Any]] = (),
    method: str | Method = "supervised",
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> SegmentationModel:
    """Return a copy of `model` that is trained on labelled images. `model` is not changed.

    Args:
        images: tensors (C, *spatial), or dictionaries with `image` and `label`, such as a MONAI `Dataset`.
        labels: a map of class indices (1, *spatial) for each image, unless the dictionaries hold them. Voxels with the
            value 255 are excluded from the loss.
        validation_data: dictionaries with `image` and `label`. If given, the weights with the best Dice are kept.
        method: a name, or a `Method` with its own settings, such as `Supervised(optimizer=...)`.
        steps: the number of optimiser steps; by default, the method's.
        batch_size: the number of patches in a step; by default, the method's.
        seed: on a CPU, the same seed gives the same model.
        device: where to train; by default, where `model` is. The result is on that device.
    """
    method = _create_method(method, model, steps=steps, batch_size=batch_size)
    if method.requirements.labels != "required" or method.requirements.source:
        raise NotApplicableError(f"method: {type(method).__name__} is an adaptation method. Use `adapt_model`.")
    scans = _preprocess_samples(model, images, labels, name="images", read_labels=True)
    validation_scans = _preprocess_samples(model, validation_data, name="validation_data", read_labels=True)
    _require_labels([*scans, *validation_scans])
    settings = _create_settings(model, device, seed)
    trained_model = train_on_scans(model, scans, method, settings, validation_scans=validation_scans).model
    _copy_requires_grad(model.network, trained_model.network)
    return trained_model


@ignore_process_group()
def adapt_model(
    model: SegmentationModel,
    images: Iterable[Sample],
    *,
    method: str | Method = "clms_plus",
    steps: int | None = None,
    batch_size: int | None = None,
    labels: Sequence[Tensor | None] | None = None,
    auxiliary: Iterable[Sample] = (),
    source_data: Iterable[Mapping[str, Any]] = (),
    priors: Sequence[float] | None = None,
    judge: bool | Judge | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> AdaptationResult:
    """Adapt a copy of `model` to the `images` of a new site. `model` and its network are not changed.

    Args:
        images: tensors (C, *spatial), or dictionaries with `image`, such as a MONAI `Dataset`. Their `label` entries
            are read only by a method that requires labels.
        method: a name, or a `Method` with its own settings, such as `CLMSPlus(round_steps=20)`.
        steps: the maximum number of optimiser steps; by default, the method's.
        batch_size: the number of patches in a step; by default, the method's.
        labels: for each image a map of class indices (1, *spatial), or None. `clms_plus` learns from those given.
        auxiliary: unlabelled images of other sites, for the methods that replay them.
        source_data: dictionaries with `image` and `label` from the source site, for the methods that need them.
        priors: each class's typical area in a slice, in mm², for the methods that use size priors.
        judge: whether the label-free judge selects the result, or a `Judge` with its own settings. By default it does
            for `clms_plus`, and other methods keep their last step.
        seed: on a CPU, the same seed gives the same model.
        device: where to adapt; by default, where `model` is. The result is on that device.

    Returns:
        The adapted model as `model`, with whether the judge `accepted` it and the `reason`.
    """
    method = _create_method(method, model, steps=steps, batch_size=batch_size)
    if method.requirements.per_scan:
        raise NotApplicableError(f"{type(method).__name__} adapts to each scan in `predict`, from a model directory.")
    _validate_priors(priors, model.spec.class_count)
    read_labels = method.requirements.labels == "required"
    inputs = AdaptationInputs(
        scans=_preprocess_samples(model, images, labels, name="images", read_labels=read_labels),
        auxiliary=_preprocess_samples(model, auxiliary, name="auxiliary", read_labels=False),
        source=_preprocess_samples(model, source_data, name="source_data", read_labels=True),
        priors=priors,
    )
    _require_labels(inputs.source)
    settings = _create_settings(model, device, seed)
    if isinstance(judge, Judge):
        result = adapt_to_scans(model, inputs, method, settings, judge=judge, use_judge=True)
    else:
        result = adapt_to_scans(model, inputs, method, settings, use_judge=judge)
    _copy_requires_grad(model.network, result.model.network)
    return result


def _copy_requires_grad(source: nn.Module, destination: nn.Module) -> None:
    """Revert a method's freezing of parameters, so that the caller can continue to train the result."""
    frozen_names = {name for name, parameter in source.named_parameters() if not parameter.requires_grad}
    for name, parameter in destination.named_parameters():
        parameter.requires_grad_(name not in frozen_names)


def _validate_priors(priors: Sequence[float] | None, class_count: int) -> None:
    if priors is not None and (len(priors) != class_count or not all(area > 0 for area in priors)):
        raise InputError(f"priors must be {class_count} positive area(s), one for each class, got {list(priors)}.")


def _create_method(method: str | Method, model: SegmentationModel, **overrides: int | None) -> Method:
    """Return a new method with `overrides`. A given instance is copied, because a run stores its state in it."""
    settings = {name: value for name, value in overrides.items() if value is not None}
    _validate_counts(**settings)
    if isinstance(method, Method):
        method = copy.deepcopy(method)
        for name, value in settings.items():
            setattr(method, name, value)
        _validate_counts(steps=method.steps, epochs=method.epochs, batch_size=method.batch_size)
        return method
    method_class = get_method_class(method)
    defaults = method_class.get_default_settings(spatial_dims=model.spec.spatial_dims, compact=False)
    return method_class(**(defaults | settings))


def _validate_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"{name} must be a positive integer, got {value!r}.")


def _create_settings(model: SegmentationModel, device: str | torch.device | None, seed: int) -> RunSettings:
    return RunSettings(device=select_device(device or model.device), seed=seed, handlers=[ProgressLogger()])


def _preprocess_samples(
    model: SegmentationModel,
    samples: Iterable[Sample],
    labels: Sequence[Tensor | None] | None = None,
    *,
    name: str,
    read_labels: bool,
) -> list[Scan]:
    """Preprocess `samples`. `name` is their parameter's, for errors. `read_labels` also reads the key `label`."""
    scans = []
    for index, sample in enumerate(samples):
        if isinstance(sample, Mapping) and "image" not in sample:
            raise InputError(f"{name}[{index}]: has no key 'image', only {list(sample)}.")
        image = sample["image"] if isinstance(sample, Mapping) else sample
        label = sample.get("label") if read_labels and isinstance(sample, Mapping) else None
        if labels is not None and index < len(labels):
            label = labels[index]
        try:
            if label is not None:
                _validate_label(label, image, model.spec.class_count)
            scans.append(replace(model.preprocess(image, label), case=f"{name}[{index}]"))
        except InputError as error:
            raise InputError(f"{name}[{index}]: {error}") from error
    if labels is not None and len(labels) != len(scans):
        raise InputError(f"labels has {len(labels)} items, and {name} has {len(scans)}.")
    return scans


def _validate_label(label: Tensor, image: Tensor, class_count: int) -> None:
    expected_shape = (1, *image.shape[1:])
    if tuple(label.shape) != expected_shape:
        raise InputError(f"Expected a label map of shape {expected_shape}, got {tuple(label.shape)}.")
    values = set(torch.as_tensor(label).unique().tolist())
    if invalid_values := values - {*range(class_count + 1), IGNORE_LABEL}:
        raise InputError(f"Expected label values from 0 to {class_count}, got {min(invalid_values)}.")
    # A mask that was saved as 0 and 255 would otherwise be read as unlabelled.
    if values == {0, IGNORE_LABEL}:
        raise InputError(f"The label holds only 0 and {IGNORE_LABEL}, which marks ignored voxels. Use class indices.")


def _require_labels(scans: Sequence[Scan]) -> None:
    for scan in scans:
        if scan.label is None:
            raise InputError(f"{scan.case}: has no label.")
