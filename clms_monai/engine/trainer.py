"""The training loop of source training and every method."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from clms_monai.acceleration import accelerate
from clms_monai.engine.distributed import average_running_statistics, distribute_stage
from clms_monai.engine.updates import apply_update
from clms_monai.errors import DivergedError
from clms_monai.methods.base import Batch, Losses, Method, Stage
from clms_monai.runtime.distributed import get_rank, get_world_size
from clms_monai.runtime.seeding import seed_global_rng, seeded_rng

# Reading a loss from an accelerator waits for all queued work, so losses are read in groups.
_MAX_PENDING_STEPS = 20


def get_loss_terms(row: dict[str, Any]) -> dict[str, float]:
    """Return the loss terms of one `row` of a trainer's history."""
    return {name: value for name, value in row.items() if name not in ("step", "stage")}


class Handler:
    """Receives the events of a run. Subclasses override those that they need."""

    def on_start(self, trainer: Trainer) -> None:
        """Called before the first step."""

    def on_chunk(self, trainer: Trainer, step_fraction: float) -> None:
        """Called within a step, with the fraction of it that is done."""

    def on_step(self, trainer: Trainer) -> None:
        """Called after each step."""

    def on_end(self, trainer: Trainer) -> None:
        """Called when the run ends, also by an exception."""


class ScheduledStep(NamedTuple):
    stage: Stage
    index_in_stage: int


class Trainer:
    """Runs a method's stages. Each step's random state is derived from `(seed, step)`, so a run resumes exactly.

    Args:
        distributed: all processes run this together, and average their gradients.

    Attributes:
        step: the number of completed steps, over all stages.
        should_stop: a handler sets it to end the run after the current step.
    """

    def __init__(
        self,
        method: Method,
        stages: Sequence[Stage],
        *,
        device: torch.device,
        seed: int,
        handlers: Sequence[Handler] = (),
        distributed: bool = False,
    ) -> None:
        self.method = method
        self.device = device
        self.seed = seed
        self.handlers = list(handlers)
        self.distributed = distributed
        if distributed:
            stages = [distribute_stage(stage) for stage in stages]
        self.schedule = [ScheduledStep(stage, index) for stage in stages for index in range(stage.steps)]
        self.optimizers = [update.optimizer for stage in stages for update in stage.updates]
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["initial_lr"] = group["lr"]
        self.step = 0
        self.should_stop = False
        self._history: list[dict[str, Any]] = []
        self._pending_losses: list[Losses] = []

    @property
    def last_step(self) -> ScheduledStep:
        return self.schedule[self.step - 1]

    def run(self) -> None:
        """Run the remaining steps. Raises `DivergedError` if a loss or a trained parameter is not finite."""
        with ExitStack() as stack:
            for handler in self.handlers:
                handler.on_start(self)
                stack.callback(handler.on_end, self)
            with seeded_rng(self.seed, self.device), torch.enable_grad(), accelerate(self.method):
                while self.step < len(self.schedule) and not self.should_stop:
                    self._run_step()
                    for handler in self.handlers:
                        handler.on_step(self)
            self.validate_finite()

    def validate_finite(self) -> None:
        """Raise `DivergedError` if a loss or a trained parameter is not finite. No loss reflects the last update."""
        self.read_history()
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        if not all(parameter.isfinite().all() for group in groups for parameter in group["params"]):
            raise DivergedError(f"A parameter is not finite after step {self.step}. Reduce the learning rate.")

    def read_history(self) -> list[dict[str, Any]]:
        """Return the `step`, `stage` and loss terms of each completed step. Raises if a loss is not finite."""
        pending_losses, self._pending_losses = self._pending_losses, []
        terms = [loss.float() for losses in pending_losses for loss in losses.values()]
        values = iter(self._read_terms(terms))
        for losses in pending_losses:
            step = len(self._history) + 1
            row = {name: next(values) for name in losses}
            for name, value in row.items():
                if not math.isfinite(value):
                    raise DivergedError(f"Loss {name!r} is {value} at step {step}. Reduce the learning rate.")
            self._history.append({"step": step, "stage": self.schedule[step - 1].stage.name, **row})
        return self._history

    def get_recent_history(self) -> list[dict[str, Any]]:
        """Return the rows that `read_history` has already transferred, without synchronising with the device."""
        return self._history

    def state_dict(self) -> dict[str, Any]:
        optimizer_states = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"method": self.method.state_dict(), "optimizers": optimizer_states, "history": self.read_history()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.method.load_state_dict(state["method"])
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        self._history = state["history"]
        self.step = len(self._history)

    def _run_step(self) -> None:
        stage, index = self.schedule[self.step]
        shared_rng = self._seed_step()
        stage.before(shared_rng, index)
        sample_rng = self._seed_step(get_rank() + 1) if self.distributed and stage.updates else shared_rng
        losses = self._apply_updates(stage, index, stage.sample(sample_rng, index))
        if self.distributed and stage.updates:
            average_running_statistics(self.method)
        stage.after(shared_rng, index)
        self.step += 1
        self._pending_losses.append(losses)
        # Processes read at every step, because only one of them reads at the irregular times of checkpoints.
        if self.device.type == "cpu" or self.distributed or len(self._pending_losses) >= _MAX_PENDING_STEPS:
            self.read_history()

    def _seed_step(self, *stream: int) -> torch.Generator:
        """Seed the global generator, which dropout uses, and return a new generator for this step and `stream`."""
        global_seed, local_seed = np.random.SeedSequence([self.seed, self.step, *stream]).generate_state(2).tolist()
        seed_global_rng(global_seed, self.device)
        return torch.Generator().manual_seed(local_seed)

    def _apply_updates(self, stage: Stage, index: int, batch: Batch) -> Losses:
        losses: Losses = {}
        for update_index, update in enumerate(stage.updates):
            for group in update.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * update.schedule(index / stage.steps)
            report_progress = partial(self._report_chunk, update_index, len(stage.updates))
            losses |= apply_update(
                update, batch, device=self.device, chunk=stage.chunk, report_progress=report_progress
            )
        return losses

    def _report_chunk(self, update_index: int, update_count: int, batch_fraction: float) -> None:
        for handler in self.handlers:
            handler.on_chunk(self, (update_index + batch_fraction) / update_count)

    def _read_terms(self, terms: list[torch.Tensor]) -> list[float]:
        """Return the values of the scalar `terms`, averaged over the processes."""
        if not terms:
            return []
        values = torch.stack(terms)
        if self.distributed:
            dist.all_reduce(values)
            values /= get_world_size()
        return values.tolist()
