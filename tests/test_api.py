"""Training and adaptation in memory."""

import contextlib
import copy
import logging
import random
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from monai.data import Dataset
from monai.networks.nets import DynUNet, SegResNet

import clms_monai
from clms_monai.selection.validators import compute_class_dice
from tests.methods.factories import find_changed_keys

SHAPE = (24, 24, 8)
PATCH_SIZE = (16, 16, 8)


def create_cases(count, seed):
    """Return images of a bright box in noise, with intensities around 100, and their labels."""
    rng = torch.Generator().manual_seed(seed)
    images = []
    labels = []
    for _ in range(count):
        row, column = torch.randint(4, 10, (2,), generator=rng).tolist()
        label = torch.zeros(1, *SHAPE, dtype=torch.uint8)
        label[:, row : row + 10, column : column + 10, 2:6] = 1
        images.append(100 + 40 * label + 8 * torch.randn(label.shape, generator=rng))
        labels.append(label)
    return images, labels


def wrap_network(network):
    return clms_monai.SegmentationModel.from_module(network, spatial_dims=3, patch_size=PATCH_SIZE, class_names=["box"])


def create_model(seed=0):
    torch.manual_seed(seed)
    network = SegResNet(init_filters=8, blocks_down=(1, 1), blocks_up=(1,), out_channels=2, norm="batch")
    return wrap_network(network)


def compute_mean_dice(model, images, labels):
    scores = [
        compute_class_dice(label, model.predict(image), 1, empty_value=0.0)
        for image, label in zip(images, labels, strict=True)
    ]
    return float(torch.cat(scores).mean())


@pytest.fixture(scope="module")
def trained_model():
    method = clms_monai.Supervised(batch_size=2, optimizer=lambda weights: torch.optim.Adam(weights, lr=0.02))
    return clms_monai.train_model(create_model(), *create_cases(4, seed=0), method=method, steps=60)


def test_train_model_learns_a_3d_structure(trained_model):
    assert compute_mean_dice(trained_model, *create_cases(2, seed=1)) > 0.9


@pytest.mark.parametrize("method", ["clms_plus", "adabn"])
def test_adapt_model_recovers_a_3d_model_after_a_shift(trained_model, method):
    images, labels = create_cases(4, seed=2)
    images = [image + 30 for image in images]
    result = clms_monai.adapt_model(trained_model, images, method=method, steps=10)
    assert result.accepted
    assert compute_mean_dice(trained_model, images, labels) < 0.5
    assert compute_mean_dice(result.model, images, labels) > 0.8


def test_rejected_adaptation_returns_the_unadapted_weights(trained_model):
    images, _ = create_cases(2, seed=3)
    result = clms_monai.adapt_model(trained_model, images, steps=2, judge=clms_monai.Judge(margin=1))
    assert not result.accepted
    assert result.reason.startswith("The unadapted model was kept")
    assert not find_changed_keys(trained_model.network, result.model.network)


def capture_global_state():
    loggers = {
        name: (logger.level, list(logger.handlers), list(logger.filters), logger.propagate)
        for name, logger in logging.root.manager.loggerDict.items()
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers)
    }
    return {
        "torch_rng": torch.get_rng_state().tolist(),
        "numpy_rng": np.random.get_state()[1].tolist(),
        "python_rng": random.getstate(),
        "sys.path": list(sys.path),
        "loggers": loggers,
        "root_logger": (logging.root.level, list(logging.root.handlers)),
        "grad_mode": torch.is_grad_enabled(),
    }


def test_adapting_two_models_leaves_global_state_unchanged():
    models = [create_model(1), create_model(2)]
    images, _ = create_cases(2, seed=0)
    state_before = capture_global_state()
    for model in models:
        clms_monai.adapt_model(model, images, steps=2, judge=False)
    assert capture_global_state() == state_before


@pytest.fixture(scope="module")
def adaptation(tmp_path_factory):
    """One adaptation in an empty working directory, with copies of its arguments from before the call."""
    model = create_model()
    images, _ = create_cases(2, seed=0)
    run = SimpleNamespace(
        model=model,
        images=images,
        network_before=copy.deepcopy(model.network),
        images_before=copy.deepcopy(images),
        working_directory=tmp_path_factory.mktemp("working_directory"),
    )
    with contextlib.chdir(run.working_directory):
        run.result = clms_monai.adapt_model(model, images, steps=2, judge=False)
    return run


def test_adapt_model_writes_no_file(adaptation):
    assert list(adaptation.working_directory.iterdir()) == []


def test_adapt_model_leaves_the_images_unchanged(adaptation):
    assert all(map(torch.equal, adaptation.images, adaptation.images_before, strict=True))


def test_adapt_model_changes_only_the_weights_of_its_copy(adaptation):
    assert not find_changed_keys(adaptation.network_before, adaptation.model.network)
    assert find_changed_keys(adaptation.network_before, adaptation.result.model.network)


def test_adapt_model_leaves_the_training_state_of_the_network_unchanged(adaptation):
    network = adaptation.model.network
    assert all(layer.training for layer in network.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())


def find_frozen_parameters(model):
    return {name for name, parameter in model.network.named_parameters() if not parameter.requires_grad}


@pytest.mark.parametrize("method", ["clms_plus", "tent", "adabn"])
def test_adapted_network_has_the_same_frozen_parameters_as_the_original(method):
    model = create_model()
    model.network.convInit.requires_grad_(False)
    result = clms_monai.adapt_model(model, create_cases(1, seed=0)[0], method=method, steps=1, judge=False)
    assert find_frozen_parameters(result.model) == {"convInit.conv.weight"}


@pytest.fixture
def callers_process_group(monkeypatch):
    """A mock of `torch.distributed` in rank 1 of a job that the caller initialised."""
    dist = MagicMock()
    dist.get_world_size.return_value = 2
    dist.get_rank.return_value = 1
    monkeypatch.setattr("clms_monai.runtime.distributed.dist", dist)
    return dist


def test_adapt_model_does_not_use_the_callers_process_group(callers_process_group):
    clms_monai.adapt_model(create_model(), create_cases(1, seed=0)[0], method="adabn", judge=True)
    assert callers_process_group.method_calls == []


def test_train_model_does_not_use_the_callers_process_group(callers_process_group):
    (image,), (label,) = create_cases(1, seed=0)
    samples = [{"image": image, "label": label}]
    clms_monai.train_model(create_model(), samples, validation_data=samples, steps=1)
    assert callers_process_group.method_calls == []


@pytest.mark.parametrize("method", ["clms_plus", "tent", "icarl"])
def test_train_model_rejects_an_adaptation_method(method):
    with pytest.raises(clms_monai.NotApplicableError, match="is an adaptation method"):
        clms_monai.train_model(create_model(), *create_cases(1, seed=0), method=method)


def test_result_is_determined_by_the_seed():
    model = create_model()
    images, _ = create_cases(2, seed=0)
    first, repeated, other = (
        clms_monai.adapt_model(model, images, method="tent", steps=2, seed=seed).model for seed in (1, 1, 2)
    )
    assert not find_changed_keys(first, repeated)
    assert find_changed_keys(first, other)


def test_label_free_method_does_not_read_a_datasets_labels():
    images, _ = create_cases(2, seed=0)
    dataset = Dataset([{"image": image, "label": "not a tensor"} for image in images])
    from_dataset = clms_monai.adapt_model(create_model(), dataset, method="tent", steps=2).model
    from_tensors = clms_monai.adapt_model(create_model(), images, method="tent", steps=2).model
    assert not find_changed_keys(from_dataset, from_tensors)


def test_network_with_deep_supervision_trains():
    network = DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4, 4, 4], deep_supervision=True)
    trained = clms_monai.train_model(wrap_network(network), *create_cases(1, seed=0), steps=1)
    assert "output_block.conv.conv.weight" in find_changed_keys(network, trained.network)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "tnet"}, "Did you mean 'tent'"),
        ({"method": "lwf"}, "needs a label for every image"),
        ({"method": "adaptsegnet"}, "needs labelled source images"),
        ({"method": "tent", "labels": create_cases(2, seed=0)[1]}, "does not use labels"),
        ({"labels": create_cases(1, seed=0)[1]}, "labels has 1 items, and images has 2"),
        ({"labels": [torch.zeros(SHAPE), None]}, r"images\[0\]: Expected a label map of shape"),
        ({"labels": [None, torch.full((1, *SHAPE), 3)]}, r"images\[1\]: Expected label values from 0 to 1, got 3"),
        ({"steps": 0}, "steps must be a positive integer"),
        ({"method": clms_monai.Tent(batch_size=0)}, "batch_size must be a positive integer, got 0"),
        ({"seed": -1}, "seed must be a non-negative integer, got -1"),
        ({"method": "adami", "priors": [100, 200]}, r"priors must be 1 positive area\(s\)"),
        ({"method": "adami", "priors": [-5]}, r"priors must be 1 positive area\(s\)"),
        ({"auxiliary": [{"img": torch.zeros(1, *SHAPE)}]}, r"auxiliary\[0\]: has no key 'image'"),
    ],
)
def test_adapt_model_rejects_invalid_arguments(options, message):
    with pytest.raises(clms_monai.InputError, match=message):
        clms_monai.adapt_model(create_model(), create_cases(2, seed=0)[0], **options)
