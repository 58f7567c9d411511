"""The interface of a method: its requirements, and the stages of updates that the training loop runs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from clms_monai.data.cache import TensorCache
from clms_monai.data.sampler import PatchSampler
from clms_monai.errors import NotApplicableError
from clms_monai.models.model import SegmentationModel
from clms_monai.models.spec import ModelSpec
from clms_monai.networks.norms import find_batch_norms, get_norm_parameters
from clms_monai.selection.validators import StabilityValidator

Batch = dict[str, Tensor]
Losses = dict[str, Tensor]
OptimizerFactory = Callable[[Iterable[nn.Parameter]], Optimizer]

_DEFAULT_CANDIDATE_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """The inputs that a method needs. It receives no others, so a label-free method cannot read a label.

    Attributes:
        labels: of the target scans. With `optional`, it learns from the scans that have one, such as corrections.
        source: it needs labelled scans of the source site.
        parts: it needs `Context.parts`.
        auxiliary: it uses unlabelled scans of other sites, if there are any.
        tags: it uses slice tags and size priors, if there are any.
        normalisation: it needs batch norm with running `statistics`, or any norm layers with `parameters`.
        spatial_dims: the network dimensions that it supports.
        judge: by default, the judge selects its result. Otherwise the last step is kept.
        per_scan: it runs separately on each scan that is predicted.
    """

    labels: Literal["unused", "optional", "required"] = "unused"
    source: bool = False
    parts: bool = False
    auxiliary: bool = False
    tags: bool = False
    normalisation: Literal["statistics", "parameters"] | None = None
    spatial_dims: tuple[int, ...] = (2, 3)
    judge: bool = False
    per_scan: bool = False

    def validate_model(self, model: SegmentationModel, method_name: str) -> None:
        """Raise `NotApplicableError` if the method cannot adapt `model`."""
        if model.spec.spatial_dims not in self.spatial_dims:
            raise NotApplicableError(
                f"The method {method_name} works on single slices, and this model's network is "
                f"{model.spec.spatial_dims}D."
            )
        if self.normalisation == "statistics" and not find_batch_norms(model.network):
            raise NotApplicableError(
                f"The method {method_name} needs batch-norm statistics, and this network has none."
            )
        if self.normalisation == "parameters" and not get_norm_parameters(model.network):
            raise NotApplicableError(
                f"The method {method_name} trains the scales and shifts of normalisation, and this network has none."
            )


@dataclass(frozen=True, kw_only=True)
class Context:
    """The inputs of a method. Intensities lie in [-1, 1].

    Attributes:
        initial_model: the model to start from. It is the method's own copy.
        ensemble: the unadapted ensemble, if `initial_model` is one of its members. It must not be changed.
        scans: the target scans. They have labels only as far as the method's `Requirements` ask for them.
        auxiliary: unlabelled scans of other sites.
        source: labelled scans of the source site.
        validator: scores a model without labels. It is None in source training and in `per_scan` runs.
        priors: each class's typical area in a slice that contains it, in mm².
        parts: the modules that `equip` trained at the source site.
        cache: stores the CPU tensors that the method holds for the whole run.
        world_size: the number of processes, each of which draws its own batches.
    """

    initial_model: SegmentationModel
    ensemble: SegmentationModel | None = None
    scans: PatchSampler
    auxiliary: PatchSampler | None = None
    source: PatchSampler | None = None
    validator: StabilityValidator | None = None
    priors: Sequence[float] | None = None
    parts: nn.Module | None = None
    cache: TensorCache = field(default_factory=TensorCache)
    world_size: int = 1

    @property
    def spec(self) -> ModelSpec:
        return self.initial_model.spec

    @property
    def inference_patch_size(self) -> tuple[int, ...]:
        """The size of the network's input in prediction, of which a training patch may be a part."""
        size = self.spec.inference_size
        return self.scans.patch_size if size is None else (size, size, *self.scans.patch_size[2:])


@dataclass(frozen=True)
class Update:
    """One step of `optimizer` on the sum of `losses`.

    Attributes:
        schedule: maps the stage's progress, from 0 to 1, to a factor on the learning rates.
        chunk: overrides `Stage.chunk`.
        groups: lists of the batch's keys. `losses` is given one group at a time, which saves memory.
    """

    optimizer: Optimizer
    losses: Callable[[Batch], Losses]
    schedule: Callable[[float], float] = lambda progress: 1.0
    chunk: int | None = None
    groups: Sequence[Sequence[str]] = ()


@dataclass(frozen=True)
class Stage:
    """A loop of `steps` steps. Each calls `before`, draws a batch with `sample`, runs `updates`, and calls `after`.

    The three functions are given a generator and the step's index in the stage. With several processes, each one's
    `sample` has its own seed. The other two, and `sample` in a stage without updates, have one seed in all processes.

    Attributes:
        chunk: the maximum number of samples in one pass. Gradients accumulate over the chunks of a batch.
        candidate_every: the model is offered for selection after this many steps, and after the last. By default it
            is offered ten times.
        only_prepares: the stage offers no candidates.
    """

    name: str
    steps: int
    sample: Callable[[torch.Generator, int], Batch]
    updates: Sequence[Update] = ()
    after: Callable[[torch.Generator, int], None] = lambda rng, step: None
    chunk: int | None = None
    candidate_every: int | None = None
    only_prepares: bool = False
    before: Callable[[torch.Generator, int], None] = lambda rng, step: None

    def offers_candidate(self, step_index: int) -> bool:
        if self.only_prepares:
            return False
        interval = self.candidate_every or math.ceil(self.steps / _DEFAULT_CANDIDATE_COUNT)
        return (step_index + 1) % interval == 0 or step_index + 1 == self.steps


class Method(nn.Module):
    """An algorithm that trains or adapts a model. To resume exactly, it keeps all its state in `state_dict`.

    Args:
        steps: the number of optimiser steps. If None, it is `epochs` passes over the scans.
        batch_size: the number of patches in one step.

    Attributes:
        compact: constructor arguments that scale the method down for models of the `compact` preset.
        settings_3d: constructor arguments for 3D networks, whose patches are many times larger.
    """

    requirements: ClassVar[Requirements] = Requirements()
    compact: ClassVar[Mapping[str, Any]] = {}
    settings_3d: ClassVar[Mapping[str, Any]] = {"batch_size": 2}

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A dataclass assigns its fields without calling `nn.Module.__init__`, and a field may hold a module.
        method = super().__new__(cls)
        nn.Module.__init__(method)
        return method

    def __init__(self, *, steps: int | None = None, epochs: int = 50, batch_size: int = 4) -> None:
        self.steps = steps
        self.epochs = epochs
        self.batch_size = batch_size

    @classmethod
    def get_default_settings(cls, *, spatial_dims: int, compact: bool) -> dict[str, Any]:
        """Return the constructor arguments that replace the published defaults for such a model."""
        settings: dict[str, Any] = {}
        if compact:
            settings.update(cls.compact)
        if spatial_dims == 3:
            settings.update(cls.settings_3d)
        return settings

    def stages(self, context: Context) -> list[Stage]:
        """Take the model and the data from `context`, and return the stages to run in order."""
        raise NotImplementedError

    def result(self) -> SegmentationModel:
        """Return the model in its current state."""
        raise NotImplementedError

    def count_steps(self, context: Context) -> int:
        return self.steps or self.epochs * math.ceil(len(context.scans) / (self.batch_size * context.world_size))
