from math import log

import pytest
import torch

from clms_monai.losses.importance import ImportanceLoss


@pytest.mark.parametrize("labels", [[[[1, 0]]], [[[[1, 0]]]], [[[[1, 255]]]]])
def test_voxels_are_weighted_by_the_source_margin(create_logits, labels):
    logits = create_logits([0.5, 0.1])
    loss = ImportanceLoss()(logits, torch.tensor(labels), create_logits([0.8, 0.5]), torch.tensor([1.0, 7]))
    assert loss == pytest.approx(0.75 * 7 * log(2) / 2, rel=1e-4)
