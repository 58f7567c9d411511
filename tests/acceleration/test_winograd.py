import pytest
import torch
import torch.nn.functional as F

from clms_monai.acceleration import winograd


@pytest.mark.parametrize("seed", range(12))
def test_winograd_equals_convolution_at_any_size(seed):
    torch.manual_seed(seed)
    batch_size, dilation, height, width = (int(torch.randint(1, limit, ())) for limit in (4, 5, 30, 30))
    x = torch.randn(batch_size, height, width, 3)
    weight = torch.randn(4, 3, 3, 3, requires_grad=True)
    expected = F.conv2d(x.permute(0, 3, 1, 2), weight, None, 1, dilation, dilation).permute(0, 2, 3, 1)
    grad_output = torch.randn_like(expected)
    (expected_gradient,) = torch.autograd.grad(expected, weight, grad_output)

    assert (winograd.convolve(x, weight.detach(), dilation) - expected).norm() < 3e-5 * expected.norm()
    gradient = winograd.compute_weight_gradient(x, grad_output, dilation)
    assert (gradient - expected_gradient).norm() < 3e-5 * expected_gradient.norm()
