"""Metrics and statistics."""

from clms_monai.evaluation.metrics import VolumeMetrics

__all__ = ["VolumeMetrics"]
