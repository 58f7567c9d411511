"""nnU-Net v2 results directories.

nnU-Net orders the axes of a volume (slices, rows, columns), and a `SegmentationModel` (rows, columns, slices). The
components here, and the weights of their networks, use the second order.
"""
