import pytest
import torch

from clms_monai.interop.nnunet import inferer
from clms_monai.interop.nnunet.inferer import NnunetInferer

CPU = torch.device("cpu")


@pytest.mark.parametrize("patch_size", [(8, 6), (8, 6, 4)])
@pytest.mark.parametrize("shape", [(13, 9, 7), (5, 11, 1)])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_voxelwise_network_is_reproduced(patch_size, shape, batch_size):
    image = torch.randn(2, *shape)
    window_inferer = NnunetInferer(patch_size=patch_size, mirror_axes=[0, 1], sw_batch_size=batch_size)
    torch.testing.assert_close(window_inferer.infer_scans([image], torch.tanh, device=CPU)[0], image.tanh())


@pytest.mark.parametrize(("average_flips", "expected"), [(True, 1.5), (False, 0.0)])
def test_mirror_images_are_averaged_on_request(average_flips, expected):
    def predict_row_index(patches):
        return torch.arange(4.0).view(4, 1, 1).expand_as(patches)

    window_inferer = NnunetInferer(patch_size=(4, 4, 4), mirror_axes=[0, 2])
    images = [torch.zeros(1, 4, 4, 4)]
    (logits,) = window_inferer.infer_scans(images, predict_row_index, device=CPU, average_flips=average_flips)
    torch.testing.assert_close(logits[0, 0], torch.full((4, 4), expected))


def test_large_output_is_summed_in_half_precision(monkeypatch):
    monkeypatch.setattr(inferer, "_MAX_FLOAT32_VALUES", 0)
    image = 100 * torch.randn(1, 13, 9, 7)
    (logits,) = NnunetInferer(patch_size=(8, 6, 4)).infer_scans([image], torch.clone, device=CPU)
    torch.testing.assert_close(logits, image.half(), atol=1e-2, rtol=3e-3)
