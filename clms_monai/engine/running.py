"""Running a method: creating and running its `Trainer`."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from clms_monai.data.cache import TensorCache
from clms_monai.data.sampler import PatchSampler
from clms_monai.data.scan import Scan
from clms_monai.engine.distributed import synchronise_batch_norm
from clms_monai.engine.handlers import CheckpointHandler, SelectionHandler
from clms_monai.engine.trainer import Handler, Trainer
from clms_monai.errors import InputError
from clms_monai.methods.base import Context, Method
from clms_monai.models.spec import ModelSpec
from clms_monai.runtime.allocator import retain_freed_memory
from clms_monai.runtime.devices import move_to_device
from clms_monai.runtime.distributed import get_world_size
from clms_monai.runtime.seeding import seeded_rng
from clms_monai.selection.selector import CandidateSelector

_MAX_PATCH_SIZE = (384, 384, 64)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Where and how a method runs. Of these, only `seed` and `distributed` affect the result.

    Attributes:
        cache: stores the tensors that are held for the whole run.
        checkpoint_path: where the run is saved, and resumed from. With None, no file is written.
        handlers: additional receivers of the run's events.
        distributed: the processes of `torch.distributed` share each batch.
    """

    device: torch.device
    seed: int = 0
    cache: TensorCache = field(default_factory=TensorCache)
    checkpoint_path: Path | None = None
    checkpoint_seconds: float = 30.0
    handlers: Sequence[Handler] = ()
    distributed: bool = False

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise InputError(f"seed must be a non-negative integer, got {self.seed!r}.")


def create_sampler(spec: ModelSpec, scans: Sequence[Scan], device: torch.device) -> PatchSampler:
    """Return a sampler of the model's patch size. An axis of size None takes the smallest scan's, up to a limit."""
    if not scans:
        raise InputError("At least one training image is required, got none.")
    patch_size = [
        size or min(_MAX_PATCH_SIZE[axis], *(scan.image.shape[axis + 1] for scan in scans))
        for axis, size in enumerate(spec.patch_size)
    ]
    return PatchSampler(scans, patch_size=patch_size, device=device)


def create_trainer(
    method: Method, context: Context, settings: RunSettings, selector: CandidateSelector | None = None
) -> Trainer:
    """Return the loop that runs `method` on `context`. `selector` receives the candidates, and may stop the run."""
    context = replace(context, cache=settings.cache)
    move_to_device(context.initial_model, settings.device)
    distributed = settings.distributed and get_world_size() > 1
    if distributed:
        method.batch_size = math.ceil(method.batch_size / get_world_size())
        initial_model = synchronise_batch_norm(context.initial_model)
        context = replace(context, initial_model=initial_model, world_size=get_world_size())
    try:
        with seeded_rng(settings.seed, settings.device):
            stages = move_to_device(method, settings.device).stages(context)
    except InputError:
        raise
    except (TypeError, ValueError) as error:  # optimisers validate their settings only now
        raise InputError(f"The settings of the method {type(method).__name__} are invalid: {error}") from error
    handlers: list[Handler] = []
    if selector is not None:
        handlers.append(SelectionHandler(selector))
    if settings.checkpoint_path is not None:
        interval_seconds = settings.checkpoint_seconds
        handlers.append(
            CheckpointHandler(settings.checkpoint_path, selector=selector, interval_seconds=interval_seconds)
        )
    handlers += settings.handlers
    return Trainer(
        method, stages, device=settings.device, seed=settings.seed, handlers=handlers, distributed=distributed
    )


def run_trainer(trainer: Trainer) -> None:
    """Run `trainer` with the process-wide settings for its device, and restore them afterwards."""
    with ExitStack() as stack:
        if trainer.device.type == "cuda":
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
        else:
            stack.enter_context(retain_freed_memory())
        trainer.run()
