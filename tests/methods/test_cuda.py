"""Every method computes on a GPU what it computes on a CPU, and resumes there."""

import pytest
import torch

from clms_monai.methods import METHODS
from tests.methods.factories import CPU, METHODS_3D, StateRecorder, find_changed_keys, get_losses, prepare_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CUDA = torch.device("cuda")
RUNS = [(name, 2) for name in METHODS] + [(name, 3) for name in METHODS_3D]


@pytest.fixture
def force_float32(monkeypatch):
    monkeypatch.setattr("clms_monai.runtime.devices.has_native_bfloat16", lambda device: False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("class_count", [1, 3])
@pytest.mark.parametrize(("name", "spatial_dims"), RUNS)
def test_gpu_losses_equal_cpu_losses_in_float32(force_float32, name, spatial_dims, class_count):
    losses = []
    for device in (CPU, CUDA):
        _, trainer = prepare_run(name, class_count, spatial_dims, device=device)
        trainer.run()
        losses.append(get_losses(trainer))
    assert losses[1] == pytest.approx(losses[0], rel=0.02, abs=1e-3)


@pytest.mark.parametrize(("name", "spatial_dims"), RUNS)
def test_gpu_in_its_default_precision_trains_the_same_tensors_as_a_cpu(name, spatial_dims):
    changed_keys = []
    for device in (CPU, CUDA):
        network, trainer = prepare_run(name, 3, spatial_dims, device=device)
        trainer.run()
        changed_keys.append(find_changed_keys(network, trainer.method.result().network))
    # The bias of a convolution before a batch norm has a gradient of zero, up to rounding.
    assert {key for key in changed_keys[0] ^ changed_keys[1] if not key.endswith("conv.bias")} == set()


@pytest.mark.parametrize("name", ["clms", "clms_plus", "supervised"])
def test_gpu_run_resumes(name):
    recorder = StateRecorder()
    _, uninterrupted = prepare_run(name, device=CUDA, steps=8, handlers=[recorder])
    uninterrupted.run()
    _, resumed = prepare_run(name, device=CUDA, steps=8)
    resumed.load_state_dict(recorder.states[3])
    resumed.run()
    assert get_losses(resumed) == pytest.approx(get_losses(uninterrupted), rel=0.02, abs=1e-3)
