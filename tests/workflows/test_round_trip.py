"""Preprocessing, inference and post-processing together."""

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.transforms import Compose
from PIL import Image
from scipy.spatial.transform import Rotation
from torch import nn

import clms_monai
from clms_monai.io import Case, read_case, write_mask
from clms_monai.selection.validators import compute_class_dice
from clms_monai.workflows.scan_loading import ScanLoader


class Threshold(nn.Module):
    """Segments positive intensities, and records the shape of each batch."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(4.0))
        self.shapes = []

    def forward(self, images):
        self.shapes.append(tuple(images.shape))
        return self.gain * images[:, :1]


def create_model(*, spacing=None, size=48, channels=1):
    keys = ["image", "label"]
    preprocessing = [clms_monai.LoadScand("image", channels=channels), clms_monai.OrientSlicesd(keys)]
    if spacing:
        preprocessing.append(clms_monai.CropPaddingd(keys))
    preprocessing += [
        clms_monai.ScaleSlicesd("image", mode="percentile" if spacing else "slice"),
        clms_monai.ResampleSlicesd(keys, size=size, spacing=spacing),
    ]
    inferer = clms_monai.SliceWindowInferer(roi_size=size, flips=[[0], [1]])
    spec = clms_monai.ModelSpec(
        spatial_dims=2,
        in_channels=channels,
        class_names=("object",),
        activation="sigmoid",
        patch_size=(size, size),
        intensity_range="unit",
    )
    return clms_monai.SegmentationModel(Threshold(), spec, inferer=inferer, preprocessing=Compose(preprocessing))


def segment_file(model, path):
    case = Case("case", (path,))
    ScanLoader(model).load_images([case])  # its errors name the file
    image = read_case(case)
    return write_mask(model.predict(image)[0], like=image, folder=path.parent, case=case, classes=["object"])


def compute_dice(first, second):
    return compute_class_dice(torch.tensor(first).byte(), torch.tensor(second).byte(), 1, empty_value=1.0).item()


@pytest.mark.parametrize("seed", range(30))
def test_mask_is_restored_to_the_position_of_the_object(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(24, 60, 3)
    spacing = rng.uniform(0.5, 2.5, 3)
    affine = nib.affines.from_matvec(
        Rotation.random(random_state=seed).as_matrix() * spacing * rng.choice([-1, 1], 3), rng.normal(0, 50, 3)
    )
    label = np.zeros(shape, np.uint8)
    label[tuple(slice(start, start + 10) for start in rng.integers(1, shape - 11))] = 1
    image = label * 100.0
    if seed % 2:  # make the cropped border asymmetric
        image[-2, -3, -1] = 1
    nib.save(nib.Nifti1Image(image, affine), tmp_path / "scan.nii")

    mask = nib.load(segment_file(create_model(spacing=0.6 if seed % 2 else None, size=64), tmp_path / "scan.nii"))
    np.testing.assert_allclose(mask.affine, affine, atol=1e-4)
    predicted = np.asarray(mask.dataobj)
    assert compute_dice(predicted, label) > 0.97
    np.testing.assert_allclose(np.argwhere(predicted).mean(0), np.argwhere(label).mean(0), atol=0.15)


@pytest.mark.parametrize("seed", range(12))
def test_preprocessed_slices_do_not_depend_on_the_axis_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    spacing = np.roll([0.8, 0.9, 3.0 if seed < 9 else 0.85], seed)
    affine = nib.affines.from_matvec(Rotation.from_rotvec(rng.normal(0, 0.15, 3)).as_matrix() * spacing)
    original = nib.Nifti1Image(rng.random((12, 14, 16), np.float32), affine)
    nib.save(original, tmp_path / "a.nii")
    nib.save(original.as_reoriented(np.c_[rng.permutation(3), rng.choice([-1, 1], 3)]), tmp_path / "b.nii")
    first, second = ScanLoader(create_model(spacing=1.0, size=16)).load_images(
        [Case(name, (tmp_path / f"{name}.nii",)) for name in "ab"]
    )
    torch.testing.assert_close(first.image, second.image)


def test_spot_in_a_2d_image_stays_at_the_top_right(tmp_path):
    pixels = np.zeros((40, 60), np.uint8)
    pixels[2:12, 46:58] = 255
    Image.fromarray(pixels).save(tmp_path / "spot.png")
    (scan,) = ScanLoader(create_model(channels=3)).load_images([Case("spot", (tmp_path / "spot.png",))])
    assert scan.image[:, 8, 42, 0].tolist() == [1, 1, 1]
    mask = np.asarray(Image.open(segment_file(create_model(channels=3), tmp_path / "spot.png")))
    assert compute_dice(mask > 0, pixels > 0) > 0.98


def test_network_input_is_limited_to_the_batch_size():
    network = Threshold()
    stack = torch.rand(1, 1, 70, 20, 200) * 2 - 1
    probabilities = clms_monai.SliceWindowInferer(roi_size=32, sw_batch_size=4)(stack, network)
    torch.testing.assert_close(probabilities, (4 * stack).sigmoid(), atol=0.01, rtol=0)
    assert max(network.shapes) == (4, 1, 32, 32)


def test_field_of_view_in_the_wrong_unit_is_rejected(tmp_path):
    nib.save(
        nib.Nifti1Image(np.random.default_rng(0).random((32, 32, 4)), np.diag([500, 500, 3000, 1])),
        tmp_path / "scan.nii",
    )
    with pytest.raises(clms_monai.InputError, match=r"scan\.nii.*field of view is"):
        segment_file(create_model(spacing=1.0), tmp_path / "scan.nii")


def test_single_slice_is_oriented_by_its_header(tmp_path):
    pixels = np.random.default_rng(0).random((12, 16), np.float32)
    nib.save(nib.Nifti1Image(pixels, np.diag([2, 2, 2, 1])), tmp_path / "a.nii")
    nib.save(nib.Nifti1Image(pixels[::-1], np.diag([-2, 2, 2, 1])), tmp_path / "b.nii")
    nib.save(nib.Nifti1Image(pixels[..., None], np.diag([2, 2, 2, 1])), tmp_path / "c.nii")
    expected, flipped, with_slice_axis = ScanLoader(create_model(size=16)).load_images(
        [Case(name, (tmp_path / f"{name}.nii",)) for name in "abc"]
    )
    assert torch.equal(flipped.image, expected.image)
    assert torch.equal(with_slice_axis.image, expected.image)
