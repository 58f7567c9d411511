import pytest
import torch

from clms_monai.models.views import RescaledView, RotatedView


@pytest.mark.parametrize("view", [RotatedView(degrees=12, shrink=1.15), RescaledView(1.5)])
@pytest.mark.parametrize("slice_shape", [(), (3,)])
def test_view_returns_logits_on_the_grid_of_its_input(view, slice_shape):
    patches = torch.zeros(1, 2, 64, 64, *slice_shape)
    patches[:, 0, 12:30, 30:50] = 1
    restored = view(lambda perturbed: perturbed, patches)
    assert torch.equal(restored[:, :, 13:29] > 0.5, patches[:, :, 13:29] > 0)


def test_rotated_view_does_not_mix_slices():
    patches = torch.arange(3.0).expand(1, 2, 16, 16, 3)
    torch.testing.assert_close(RotatedView(degrees=12, shrink=1.15)(lambda perturbed: perturbed, patches), patches)
