"""The content hash of a scan."""

import nibabel as nib

from clms_monai import read_image
from clms_monai.server.content_hash import compute_content_hash
from tests.io import factories


def test_the_content_hash_is_independent_of_the_axis_order(tmp_path):
    original = factories.write_nifti_file(tmp_path / "original.nii")
    nib.save(nib.load(original).as_reoriented([[1, -1], [0, 1], [2, -1]]), tmp_path / "reoriented.nii")
    assert compute_content_hash(read_image(original)) == compute_content_hash(read_image(tmp_path / "reoriented.nii"))
