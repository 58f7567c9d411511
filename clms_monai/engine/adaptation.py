"""Adapting a model to a site's scans, and deciding whether to keep the result."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

import torch
from torch import nn

from clms_monai.acceleration import accelerate
from clms_monai.data.scan import Scan
from clms_monai.engine.normalisation import normalise_intensities
from clms_monai.engine.progress import LONG_RUN_SECONDS, warn_of_long_run
from clms_monai.engine.running import RunSettings, create_sampler, create_trainer, run_trainer
from clms_monai.engine.trainer import Trainer
from clms_monai.errors import DivergedError, InputError
from clms_monai.methods.base import Context, Method
from clms_monai.methods.distillation import TranslatorDistillation
from clms_monai.models.ensemble import get_first_member
from clms_monai.models.intensity import IDENTITY
from clms_monai.models.model import SegmentationModel
from clms_monai.models.spec import ModelSpec
from clms_monai.redaction import get_logger
from clms_monai.runtime.devices import autocast, move_to_device
from clms_monai.selection.judge import Judge
from clms_monai.selection.validators import StabilityValidator

logger = get_logger(__name__)

UNADAPTED = "unadapted"
DISTILLED = "distilled"
_MAX_DISTILLATION_STEPS = 1000
_MIN_SCORED_WINDOWS = 16
_MAX_REGION_SCANS = 8
_FORWARD_PASSES_PER_WINDOW = 10  # student, teacher, validator and report together


@dataclass(frozen=True, kw_only=True)
class AdaptationInputs:
    """The data of one adaptation. See `Context` for their meaning."""

    scans: Sequence[Scan]
    auxiliary: Sequence[Scan] = ()
    source: Sequence[Scan] = ()
    priors: Sequence[float] | None = None
    parts: nn.Module | None = None


@dataclass(frozen=True, kw_only=True)
class AdaptationResult:
    """The outcome of an adaptation.

    Attributes:
        model: the adapted model, or a copy of the unadapted one if `accepted` is False.
        accepted: whether the adapted model was kept.
        reason: a sentence that says which model was kept, and why.
        candidates: the `name`, `step` and label-free scores of each model that the judge considered.
        selected_candidate: the name of the one that it kept.
        history: the `step`, `stage` and loss terms of each step.
        sample_indices: the indices of a sample of the scans whose size is in proportion to the length of the run.
    """

    model: SegmentationModel
    accepted: bool
    reason: str
    candidates: Sequence[dict[str, Any]] = ()
    selected_candidate: str | None = None
    history: Sequence[dict[str, Any]] = field(default=(), repr=False)
    sample_indices: Sequence[int] = field(default=(), repr=False)


def adapt_to_scans(
    model: SegmentationModel,
    inputs: AdaptationInputs,
    method: Method,
    settings: RunSettings,
    *,
    judge: Judge | None = None,
    use_judge: bool | None = None,
) -> AdaptationResult:
    """Run `method` on a copy of `model`.

    Of an ensemble, one member is trained, and the judge compares it with the whole ensemble. Unless the model's spec
    `allows_translator`, the result has none.

    Args:
        judge: the settings of label-free scoring, which a method may also use without `use_judge`.
        use_judge: whether the judge selects the result; otherwise the last step is kept. By default, as the method's
            requirements say.
    """
    _validate_inputs(model, inputs, method)
    judge = judge or Judge()
    original_model = move_to_device(copy.deepcopy(model), settings.device).eval()
    context = _create_context(original_model, inputs, settings)
    # Scoring takes no more windows than the method trains on, so that a short run is short.
    step_count = method.count_steps(context)
    trained_windows = step_count * method.batch_size * context.scans.slices_per_patch
    max_windows = max(_MIN_SCORED_WINDOWS, trained_windows)
    validator = judge.create_validator(
        context.initial_model,
        context.scans,
        max_windows=max_windows,
        use_labels=method.requirements.labels == "optional",
    )
    context = replace(_copy_trainable_model(context), validator=validator)
    distillation = TranslatorDistillation(steps=min(step_count, _MAX_DISTILLATION_STEPS), batch_size=method.batch_size)
    if use_judge is None:
        use_judge = method.requirements.judge
    if use_judge:
        _warn_if_slow(context, max_windows)
        result = _run_with_judge(method, context, settings, judge)
    else:
        trainer = create_trainer(method, context, settings)
        run_trainer(trainer)
        reason = f"The last of {trainer.step} steps was kept, with no judge."
        result = AdaptationResult(model=method.result(), accepted=True, reason=reason, history=trainer.read_history())
    if result.model.translator is not None and not model.spec.allows_translator:
        distilled_result = _distil_translator(result, distillation, context, settings)
        result = _judge_distilled_model(distilled_result, validator, judge) if use_judge else distilled_result
    final_model = original_model
    if result.accepted:
        final_model = result.model.rescale_input(IDENTITY).replace(spec=model.spec).eval()
    sample_indices = context.scans.select_scans(torch.Generator().manual_seed(0), max_windows)
    return replace(result, model=final_model, sample_indices=sample_indices)


def _validate_inputs(model: SegmentationModel, inputs: AdaptationInputs, method: Method) -> None:
    """Raise if `inputs` lack something that `method` requires, or hold something that it must not be given."""
    name = type(method).__name__
    requirements = method.requirements
    requirements.validate_model(model, name)
    has_label = [scan.label is not None for scan in inputs.scans]
    missing_inputs = {
        "a label for every image": requirements.labels == "required" and not all(has_label),
        "labelled source images": requirements.source and not inputs.source,
        "the parts that `equip` adds to a model": requirements.parts and inputs.parts is None,
    }
    for description, is_missing in missing_inputs.items():
        if is_missing:
            raise InputError(f"The method {name} needs {description}.")
    unused_inputs = {
        "labels": requirements.labels == "unused" and any(has_label),
        "source images": not requirements.source and bool(inputs.source),
        "auxiliary images": not requirements.auxiliary and bool(inputs.auxiliary),
        "priors": not requirements.tags and bool(inputs.priors),
    }
    for description, is_unused in unused_inputs.items():
        if is_unused:
            raise InputError(f"The method {name} does not use {description}. Leave them out.")


def _create_context(model: SegmentationModel, inputs: AdaptationInputs, settings: RunSettings) -> Context:
    model = model.replace(spec=_resolve_sigmoid_overlap(model, inputs.scans))
    model, (scans, auxiliary, source) = normalise_intensities(
        model, [inputs.scans, inputs.auxiliary, inputs.source], settings.cache
    )
    sampler = create_sampler(model.spec, scans, settings.device)
    return Context(
        initial_model=model,
        scans=sampler,
        auxiliary=sampler.replace(scans=auxiliary) if auxiliary else None,
        source=sampler.replace(scans=source) if source else None,
        priors=inputs.priors,
        parts=inputs.parts,
    )


def _copy_trainable_model(context: Context) -> Context:
    """Return `context` with the method's own copy of the model, or of one member of an ensemble."""
    model = context.initial_model
    member = get_first_member(model.network)
    ensemble = None if member is model.network else model
    return replace(context, initial_model=copy.deepcopy(model.replace(network=member)), ensemble=ensemble)


def _resolve_sigmoid_overlap(model: SegmentationModel, scans: Sequence[Scan]) -> ModelSpec:
    """Return the spec to train with. Several sigmoid channels may overlap, so they are trained as regions.

    Smaller regions are written later, as in the model's label maps.
    """
    spec = model.spec
    if spec.activation != "sigmoid" or spec.class_count == 1:
        return spec
    volumes = torch.zeros(spec.class_count)
    stride = max(1, math.ceil(len(scans) / _MAX_REGION_SCANS))
    for scan in scans[::stride]:
        volumes += (model.infer(scan.image, average_flips=False).logits > 0).sum((1, 2, 3))
    region_order = tuple(volumes.argsort(descending=True, stable=True).tolist())
    return replace(spec, activation="regions", region_order=region_order)


def _warn_if_slow(context: Context, window_count: int) -> None:
    """Warn ahead of a judged run, whose first update comes only after much inference."""
    model = context.initial_model.eval()
    (patch,) = context.scans.draw(torch.Generator().manual_seed(0), 1)
    with torch.no_grad(), autocast(patch.device), accelerate(model, frozen=True):
        model(patch).cpu()  # the first call includes one-off costs
        start_time = monotonic()
        model(patch).cpu()
    seconds = (monotonic() - start_time) * window_count / context.scans.slices_per_patch * _FORWARD_PASSES_PER_WINDOW
    if seconds > LONG_RUN_SECONDS / 3:
        warn_of_long_run(seconds, context.scans.device)


def _run_with_judge(method: Method, context: Context, settings: RunSettings, judge: Judge) -> AdaptationResult:
    validator = context.validator
    assert validator is not None
    selector = judge.create_selector(validator)
    trainer = create_trainer(method, context, settings, selector)
    slice_count = sum(scan.slice_count for scan in validator.scans)
    logger.info("The judge scores %d slices of %d scans.", slice_count, len(validator.scans))
    unadapted = {"step": 0, **validator.score(validator.initial_model)}
    logger.info("unadapted model: score %.3f", unadapted["score"])
    _run_until_divergence(trainer)

    candidates: list[dict[str, Any]] = [{"name": UNADAPTED, **unadapted}]
    candidates += [{"name": f"step {candidate['step']}", **candidate} for candidate in selector.candidates]
    best = selector.best_candidate if selector.candidates else unadapted
    rejection_reason = judge.get_rejection_reason(unadapted, best)
    if rejection_reason is None and selector.candidates:
        model = method.result()
        model.load_state_dict(selector.best_weights)
        selected_candidate = f"step {best['step']}"
        reason = (
            f"Step {best['step']} was kept: it scores {best['score']:.3f} without labels, and the unadapted model "
            f"{unadapted['score']:.3f}."
        )
    else:
        model = validator.initial_model
        selected_candidate = UNADAPTED
        reason = (
            f"The unadapted model was kept: it scores {unadapted['score']:.3f} without labels, and "
            f"{rejection_reason or 'there was no candidate'}."
        )
    return AdaptationResult(
        model=model,
        accepted=selected_candidate != UNADAPTED,
        reason=reason,
        candidates=candidates,
        selected_candidate=selected_candidate,
        history=trainer.get_recent_history(),
    )


def _distil_translator(
    result: AdaptationResult, distillation: TranslatorDistillation, context: Context, settings: RunSettings
) -> AdaptationResult:
    """Return `result` with a model that has no translator. This second run has its own checkpoint file."""
    if (path := settings.checkpoint_path) is not None:
        settings = replace(settings, checkpoint_path=path.with_stem(f"{path.stem}-distillation"))
    logger.info("Distilling the translator into the network.")
    trainer = create_trainer(distillation, replace(context, initial_model=result.model), settings)
    run_trainer(trainer)
    history = [{**row, "step": len(result.history) + row["step"]} for row in trainer.read_history()]
    return replace(
        result,
        model=distillation.result().eval(),
        accepted=True,
        reason=f"{result.reason} Its translator was distilled into the network in {trainer.step} steps.",
        history=[*result.history, *history],
    )


def _judge_distilled_model(result: AdaptationResult, validator: StabilityValidator, judge: Judge) -> AdaptationResult:
    """Score the model that will be stored, and keep the unadapted model if the judge rejects it."""
    unadapted = validator.score(validator.initial_model)
    scores = validator.score(result.model)
    candidates = [*result.candidates, {"name": DISTILLED, "step": len(result.history), **scores}]
    rejection_reason = judge.get_rejection_reason(unadapted, scores)
    # An unadapted model that has a translator itself cannot be stored again.
    if rejection_reason is None or validator.initial_model.translator is not None:
        reason = f"{result.reason} The distilled model scores {scores['score']:.3f}."
        return replace(result, reason=reason, candidates=candidates, selected_candidate=DISTILLED)
    reason = (
        f"The unadapted model was kept: it scores {unadapted['score']:.3f} without labels, and once the translator "
        f"was distilled into the network, {rejection_reason}."
    )
    return replace(
        result,
        model=validator.initial_model,
        accepted=False,
        reason=reason,
        candidates=candidates,
        selected_candidate=UNADAPTED,
    )


def _run_until_divergence(trainer: Trainer) -> None:
    try:
        run_trainer(trainer)
    except DivergedError as error:
        logger.warning("%s Only earlier candidates count.", error)


def adapt_to_single_scan(
    model: SegmentationModel, scan: Scan, method: Method, *, parts: nn.Module | None, seed: int
) -> SegmentationModel:
    """Return a copy of `model` that a `per_scan` method has adapted to `scan` alone."""
    method.requirements.validate_model(model, type(method).__name__)
    settings = RunSettings(device=model.device, seed=seed)
    context = _create_context(copy.deepcopy(model), AdaptationInputs(scans=[scan], parts=parts), settings)
    create_trainer(method, context, settings).run()
    return method.result().rescale_input(IDENTITY).replace(spec=model.spec)
