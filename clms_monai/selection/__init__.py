"""Scoring models with or without labels, and selecting among them."""
