"""Seeding that leaves the caller's generators unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def seed_global_rng(seed: int, device: torch.device) -> None:
    """Seed PyTorch's generators for the CPU and for `device` only. Call it inside `seeded_rng`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def seeded_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed PyTorch's generators for the CPU and `device`, and restore their states on exit."""
    device = device or torch.device("cpu")
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed_global_rng(seed, device)
        yield
