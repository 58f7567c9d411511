"""Conversion from and to the model formats of other tools."""
