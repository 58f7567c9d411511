import pytest
import torch

from clms_monai.models.inferers import SliceWindowInferer, VolumeWindowInferer

CPU = torch.device("cpu")


@pytest.mark.parametrize("inferer", [SliceWindowInferer(roi_size=16), VolumeWindowInferer(roi_size=(16, 16, 4))])
def test_padding_and_tiling_return_each_voxel_to_its_position(inferer):
    torch.manual_seed(0)
    images = [torch.randn(1, *shape) for shape in [(9, 19, 3), (9, 19, 1), (40, 16, 9)]]
    outputs = inferer.infer_scans(images, lambda windows: windows, device=CPU)
    for output, image in zip(outputs, images, strict=True):
        torch.testing.assert_close(output, image.sigmoid())


@pytest.mark.parametrize(
    "inferer", [SliceWindowInferer(roi_size=2, flips=[[1]]), VolumeWindowInferer(roi_size=(2, 2, 1), flips=[[1]])]
)
@pytest.mark.parametrize(("average_flips", "expected"), [(False, [1.0, 0.0]), (True, [0.5, 0.5])])
def test_mirror_images_are_averaged(inferer, average_flips, expected):
    def predict_left_column(windows):
        logits = torch.full_like(windows, -50)
        logits[:, :, :, 0] = 50
        return logits

    images = [torch.zeros(1, 2, 2, 1)]
    (output,) = inferer.infer_scans(images, predict_left_column, device=CPU, average_flips=average_flips)
    assert output[0, 0, :, 0].tolist() == pytest.approx(expected)
