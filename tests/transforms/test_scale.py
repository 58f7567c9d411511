import pytest
import torch

from clms_monai import ScaleSlicesd


def scale(image, mode="percentile"):
    return ScaleSlicesd("image", mode=mode)({"image": image})["image"]


@pytest.mark.parametrize("mode", ["slice", "percentile"])
def test_constant_scan_becomes_minus_one(mode):
    assert scale(torch.full((1, 8, 8, 3), 7.0), mode).unique().tolist() == [-1]


@pytest.mark.parametrize("mode", ["slice", "percentile"])
def test_empty_slice_becomes_minus_one(mode):
    image = torch.arange(192.0).view(1, 8, 8, 3)
    image[..., 0] = 0
    assert scale(image, mode)[..., 0].unique().tolist() == [-1]


def test_percentiles_ignore_noisy_air():
    torch.manual_seed(0)
    patient = torch.rand(1, 40, 40, 4) ** 2 * 1000
    padded = torch.rand(1, 80, 80, 4) * 10
    padded[:, 20:60, 20:60] = patient
    torch.testing.assert_close(scale(padded)[:, 20:60, 20:60], scale(patient), atol=0.01, rtol=0)


def test_z_scores_are_divided_by_three():
    scaled = scale(torch.tensor([100.0, 300.0]).view(1, 2, 1, 1), "z_score")
    assert scaled.flatten().tolist() == pytest.approx([-1 / 3, 1 / 3])
