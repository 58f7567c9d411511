"""Preprocessed scans, their cache, and batches of patches drawn from them."""
