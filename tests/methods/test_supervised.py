import pytest
import torch

import clms_monai
from clms_monai.engine.running import RunSettings
from clms_monai.engine.training import train_on_scans
from clms_monai.io.labels import IGNORE_LABEL
from tests.methods.factories import CPU, create_model, create_scans


@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_ignored_voxels_are_not_learnt_as_background(spatial_dims):
    """Most of the structure is marked as ignored. As background, it would outweigh the labelled part."""
    scans = create_scans()
    structure = scans[0].label == 1
    for scan in scans:
        scan.label = scan.label.clone()
        scan.label[:, 12:][structure[:, 12:]] = IGNORE_LABEL
    method = clms_monai.Supervised(steps=60, batch_size=2, optimizer=lambda weights: torch.optim.Adam(weights, lr=0.5))
    torch.manual_seed(0)
    pointwise_network = getattr(torch.nn, f"Conv{spatial_dims}d")(1, 1, 1)
    model = create_model(1, spatial_dims, pointwise_network)
    model = train_on_scans(model, scans, method, RunSettings(device=CPU)).model
    prediction = model.postprocess(model.infer(scans[0].image))
    assert prediction[structure].float().mean() > 0.8
