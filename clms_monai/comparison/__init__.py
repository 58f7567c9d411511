"""Comparison of several adaptation methods on several sites, in one table."""

from clms_monai.comparison.command import compare

__all__ = ["compare"]
