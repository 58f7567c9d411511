"""The NIfTI and PNG writers raise if the file system accepts only part of a file."""

import numpy as np
import pytest

from clms_monai.io.formats.image_2d import write_png
from clms_monai.io.formats.nifti import write_nifti
from tests.io.factories import AXIS_ALIGNED_AFFINE, create_noise, limit_file_size

WRITERS = {
    "a.nii.gz": lambda path: write_nifti(path, create_noise((64, 64, 8)), AXIS_ALIGNED_AFFINE, None),
    "a.png": lambda path: write_png(path, create_noise((256, 256)).astype(np.uint8), 255),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("missing_bytes", [1, 20_000])
def test_short_write_raises(tmp_path, name, missing_bytes):
    path = tmp_path / name
    WRITERS[name](path)
    with pytest.raises(OSError, match="File too large"), limit_file_size(path.stat().st_size - missing_bytes):
        WRITERS[name](path)
