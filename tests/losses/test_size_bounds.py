import pytest
import torch

from clms_monai.losses.size_bounds import SizeBoundsLoss


@pytest.mark.parametrize(("bounds", "excess_pixels"), [((0.4, 0.6), 0), ((0.0, 0.4), 6553.6), ((0.6, 0.9), 6553.6)])
def test_loss_is_the_squared_excess_at_256_by_256(create_logits, bounds, excess_pixels):
    logits = create_logits([0.2, 0.8])
    lower, upper = torch.tensor(bounds).view(2, 1, 1)
    for batch in [logits, logits.unsqueeze(2)]:
        assert SizeBoundsLoss()(batch, lower, upper) == pytest.approx(excess_pixels**2 / 65536, rel=1e-4)
