"""Slicer segmentations for the tests of labels."""

import numpy as np

from tests.io.factories import AXIS_ALIGNED_AFFINE, write_itk_file

LESION = np.zeros((12, 10, 8), np.uint8)  # one voxel inside the box of `create_box_mask`
LESION[2, 6, 1] = 1


def write_segments(path, array, names, affine=AXIS_ALIGNED_AFFINE):
    """Write one layer. `names` maps values to segment names."""
    fields = {}
    for index, (value, name) in enumerate(names.items()):
        fields |= {f"Segment{index}_Name": name, f"Segment{index}_LabelValue": value, f"Segment{index}_Layer": 0}
    return write_itk_file(path, array, affine, fields)


def write_layers(path, masks, affine=AXIS_ALIGNED_AFFINE, *, has_layer_fields=True):
    """Write one layer per segment. `masks` maps segment names to binary masks."""
    fields = {}
    for index, name in enumerate(masks):
        fields[f"Segment{index}_Name"] = name
        if has_layer_fields:
            fields |= {f"Segment{index}_LabelValue": 1, f"Segment{index}_Layer": index}
    return write_itk_file(path, np.stack(list(masks.values()), axis=-1), affine, fields)
