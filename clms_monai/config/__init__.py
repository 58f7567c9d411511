"""Typed options, and the MONAI configs that the commands run."""
