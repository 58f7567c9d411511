"""The content hash by which the server identifies a scan."""

import nibabel as nib
import numpy as np
import torch
from monai.data import MetaTensor

from clms_monai.io.geometry import LPS_TO_RAS, Grid
from clms_monai.runtime.hashing import compute_fingerprint


def compute_content_hash(image: MetaTensor) -> str:
    """Hash the first channel of `image`, (C, *spatial), which is the volume that Slicer holds.

    The hash does not depend on the file format or the axis order, because Slicer changes both when it saves a volume.
    """
    grid = Grid.from_image(image)
    affine = grid.affine if grid.spacing_known else LPS_TO_RAS
    voxels = image.numpy()[0].reshape(grid.shape_3d)
    ras_voxels = nib.orientations.apply_orientation(voxels, nib.orientations.io_orientation(affine))
    return compute_fingerprint(None, [torch.from_numpy(np.array(ras_voxels, order="C"))])
