"""The disk format of a model directory: reading, writing and migrations."""
