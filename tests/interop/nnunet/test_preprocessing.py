"""Preprocessing and the restoration of the grid equal nnU-Net's, for each reader and resampling rule."""

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from PIL import Image
from scipy.spatial.transform import Rotation

import clms_monai
from clms_monai.errors import InputError
from clms_monai.interop.nnunet import grid
from clms_monai.models.activations import ScanOutput
from tests.interop.nnunet.factories import (
    create_configuration,
    create_dataset,
    create_plans,
    draw_phantom,
    read_array,
    write_case,
    write_results,
)

VOLUME_READERS = ["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient"]
TORCH_RESAMPLING = {
    key: value
    for name in ("data", "seg", "probabilities")
    for key, value in {
        f"resampling_fn_{name}": "resample_torch_fornnunet",
        f"resampling_fn_{name}_kwargs": {"is_seg": name == "seg", "force_separate_z": None},
    }.items()
}


def load_model(directory, plans=None, dataset=None):
    return clms_monai.load_model(write_results(directory / "results", plans, dataset))


def preprocess_with_stock(plans, paths):
    manager = PlansManager(plans)
    (name,) = plans["configurations"]
    configuration = manager.get_configuration(name)
    preprocessor = DefaultPreprocessor(verbose=False)
    image, _, properties = preprocessor.run_case(list(map(str, paths)), None, manager, configuration, {})
    return torch.from_numpy(image).movedim(1, -1), manager, configuration, properties


def draw_affine(rng):
    """Return an oblique affine of any orientation. Its spacings include anisotropy, equal values and rounding ties."""
    directions = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(rng.uniform(-0.2, 0.2, 3)).as_matrix() @ directions
    affine[:3, :3] *= rng.choice([0.75, 1.125, 4.5], 3)
    return affine


@pytest.mark.parametrize("seed", range(24))
def test_image_and_restored_labels_equal_stock(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(grid, "_BLOCK_SHAPE", (3, 4, 5))
    rng = np.random.default_rng(seed)
    options = [{}, {"spacing": (5.0, 1.5, 1.2)}, {"patch_size": (16, 24), "spacing": (1.5, 1.5)}][seed % 3]
    options |= TORCH_RESAMPLING if seed >= 18 else {}
    configuration = create_configuration(use_mask_for_norm=[seed % 5 == 0], **options)
    plans = create_plans({"any": configuration}, reader=VOLUME_READERS[seed % 4], transpose=rng.permutation(3).tolist())
    paths, _ = write_case(tmp_path / "scans", seed, affine=draw_affine(rng), shape=(20, 18, 10))
    model = load_model(tmp_path, plans)

    scan = model.preprocess(clms_monai.read_image(paths[0]))
    expected_image, manager, stock_configuration, properties = preprocess_with_stock(plans, paths)
    torch.testing.assert_close(scan.image, expected_image, atol=1e-4, rtol=0)

    logits = torch.from_numpy(rng.normal(size=(3, *scan.image.shape[1:]))).float()
    logits[0] -= 4 * scan.image[0]  # so that classes drop out of some blocks
    expected = convert_predicted_logits_to_segmentation_with_correct_shape(
        logits.movedim(-1, 1), manager, stock_configuration, manager.get_label_manager(create_dataset()), properties
    )
    manager.image_reader_writer_class().write_seg(expected, str(tmp_path / "stock.nii.gz"), properties)
    labels = model.restore(scan, ScanOutput(model.spec, logits=logits)).labels
    assert np.array_equal(labels[0], read_array(tmp_path / "stock.nii.gz"))


def test_colour_image_equals_stock(tmp_path):
    configuration = create_configuration(patch_size=(16, 24), spacing=(1, 1), schemes=["RGBTo01Normalization"] * 3)
    plans = create_plans({"2d": configuration}, reader="NaturalImage2DIO")
    path = tmp_path / "image.png"
    Image.fromarray(np.random.default_rng(0).integers(255, size=(20, 30, 3), dtype=np.uint8)).save(path)
    model = load_model(tmp_path, plans, create_dataset(channel_count=3))
    image = clms_monai.read_image(path)
    torch.testing.assert_close(model.preprocess(image).image, preprocess_with_stock(plans, [path])[0])
    assert model.predict(image).shape == (1, 30, 20)


def test_label_follows_the_image_with_ignored_voxels(tmp_path):
    model = load_model(tmp_path, create_plans(reader="SimpleITKIOWithReorient"))
    label = torch.zeros(1, 20, 10, 6, dtype=torch.uint8)
    label[:, 4:10, :4] = 2
    label[:, 12:, :, :2] = 255
    image = MetaTensor(label + 1.0, affine=torch.diag(torch.tensor([-0.75, 1.5, 3.0, 1])))
    expected = label[:, ::2].flip(1).permute(0, 2, 1, 3)
    assert torch.equal(model.preprocess(image, label).label, expected)


def test_preprocessing_leaves_the_image_unchanged(tmp_path):
    image = torch.from_numpy(draw_phantom(0)[0])
    load_model(tmp_path).preprocess(image)
    assert np.array_equal(image, draw_phantom(0)[0])


def test_tensor_without_spacing_is_not_resampled(tmp_path):
    assert load_model(tmp_path).preprocess(torch.rand(1, 20, 18, 10)).image.shape == (1, 18, 20, 10)


def test_probabilities_match_the_labels(tmp_path):
    model = load_model(tmp_path)
    scan = model.preprocess(clms_monai.read_image(write_case(tmp_path / "scans")[0][0]))
    labels, probabilities = model.restore(scan, model.infer(scan.image), with_probabilities=True)
    assert torch.equal(torch.cat([1 - probabilities.sum(0, keepdim=True), probabilities]).argmax(0), labels[0].long())


@pytest.mark.parametrize("voxel_size", [0.001, 1000])
def test_implausible_voxel_size_is_rejected(tmp_path, voxel_size):
    nib.save(nib.Nifti1Image(draw_phantom(0)[0][0], np.diag([voxel_size] * 3 + [1])), tmp_path / "scan.nii")
    with pytest.raises(InputError, match="Check its voxel size"):
        load_model(tmp_path).preprocess(clms_monai.read_image(tmp_path / "scan.nii"))
