import torch

from clms_monai import Context, ICaRL
from clms_monai.engine.running import create_sampler
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.methods.icarl import select_by_herding
from tests.methods.factories import CPU, create_model, create_scans


def test_herding_keeps_the_running_mean_nearest_to_the_mean():
    assert select_by_herding(torch.tensor([[1.0, 0], [1, 0], [0, 1]]), 3) == [0, 2, 1]


def test_ignored_voxels_do_not_make_a_slice_foreground():
    (scan,) = create_scans(scan_count=1)
    scan.label[:, :2, :2, 0] = IGNORE_LABEL  # in the only slice without foreground
    model = create_model()
    sampler = create_sampler(model.spec, [scan], CPU)
    method = ICaRL(memory=0.1)
    method.stages(Context(initial_model=model, scans=sampler, source=sampler))
    assert [index.slice_index == 0 for index in method.exemplars] == [False, True]
