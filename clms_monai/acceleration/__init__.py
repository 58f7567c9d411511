"""Optional passes that make a built network faster without changing its function."""

from clms_monai.acceleration.passes import accelerate

__all__ = ["accelerate"]
