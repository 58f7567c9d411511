"""What each method trains and leaves frozen, in 2D and 3D, and that it resumes exactly."""

import pytest
import torch
from monai.networks.nets import UNet

import clms_monai
from clms_monai.methods import METHODS
from clms_monai.runtime.devices import has_native_bfloat16
from tests.methods.factories import CPU, METHODS_3D, StateRecorder, find_changed_keys, prepare_run

ALL_GROUPS = {"first", "norms", "head", "other", "statistics"}
TRAINED_GROUPS = {
    **dict.fromkeys(METHODS, ALL_GROUPS),
    "clms": ALL_GROUPS - {"statistics"},
    "adabn": {"statistics"},
    "tent": {"norms", "statistics"},
    "pafa_cl": ALL_GROUPS - {"head"},
    "tsf": {"first", "norms", "statistics"},
    "crots": ALL_GROUPS - {"norms"},
    "iapc": ALL_GROUPS - {"norms"},
    "lwf": ALL_GROUPS - {"statistics"},
    "tta": set(),
}


def find_changed_groups(before, after):
    """Classify the changed tensors of a network by the kind and position of their layer."""
    convolutions = [name for name, layer in before.named_modules() if isinstance(layer, torch.nn.modules.conv._ConvNd)]
    groups = set()
    for key in find_changed_keys(before, after):
        layer_name, _, tensor_name = key.rpartition(".")
        layer = before.get_submodule(layer_name)
        if tensor_name.startswith(("running", "num_batches")):
            groups.add("statistics")
        elif isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            groups.add("norms")
        elif layer_name in convolutions[:2]:
            groups.add("first")
        else:
            groups.add("head" if layer_name == convolutions[-1] else "other")
    return groups


@pytest.mark.parametrize("class_count", [1, 3])
@pytest.mark.parametrize(("name", "spatial_dims"), [(name, 2) for name in METHODS] + [(name, 3) for name in METHODS_3D])
def test_method_trains_exactly_its_parameter_groups(name, spatial_dims, class_count):
    network, trainer = prepare_run(name, class_count, spatial_dims)
    trainer.run()
    assert find_changed_groups(network, trainer.method.result().network) == TRAINED_GROUPS[name]


@pytest.mark.parametrize("name", sorted(METHODS.keys() - METHODS_3D))
def test_slice_method_rejects_a_3d_network(name):
    with pytest.raises(clms_monai.NotApplicableError, match="works on single slices"):
        prepare_run(name, spatial_dims=3)


def test_only_slice_based_methods_reject_3d_networks():
    assert METHODS.keys() - METHODS_3D == {"adami", "adaent", "adasource", "cda", "tta"}


@pytest.mark.parametrize("name", METHODS)
def test_method_trains_the_same_groups_in_the_non_default_precision(name, monkeypatch):
    is_native = has_native_bfloat16(CPU)
    monkeypatch.setattr("clms_monai.runtime.devices.has_native_bfloat16", lambda device: not is_native)
    network, trainer = prepare_run(name)
    trainer.run()
    assert find_changed_groups(network, trainer.method.result().network) == TRAINED_GROUPS[name]


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"tta", "adabn"}))
def test_resumed_run_ends_with_the_same_weights(name):
    recorder = StateRecorder()
    _, uninterrupted = prepare_run(name, steps=4, handlers=[recorder])
    uninterrupted.run()
    _, resumed = prepare_run(name, steps=4)
    resumed.load_state_dict(recorder.states[-2])
    resumed.run()
    assert not find_changed_keys(uninterrupted.method.result(), resumed.method.result())


METHODS_WITH_NORM_REQUIREMENT = ["adabn", "fsm", "clms", "tent", "tsf"]


def create_instance_norm_network():
    return UNet(2, 1, 1, (4, 4, 4), (2, 2), num_res_units=1)


@pytest.mark.parametrize("name", METHODS_WITH_NORM_REQUIREMENT)
def test_method_rejects_a_network_without_its_norm_layers(name):
    with pytest.raises(clms_monai.NotApplicableError, match="this network has none"):
        prepare_run(name, network=create_instance_norm_network())


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {*METHODS_WITH_NORM_REQUIREMENT, "tta"}))
def test_method_trains_a_network_with_instance_norm(name):
    network, trainer = prepare_run(name, network=create_instance_norm_network())
    trainer.run()
    assert find_changed_keys(network, trainer.method.result().network)
