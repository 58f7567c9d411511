"""The reference side: the same jobs in stock MONAI, as its tutorials write them. Times exclude the imports."""

import json
import time
from collections.abc import Callable, Iterable
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import torch
from monai import metrics, transforms
from monai.bundle import ConfigParser
from monai.data import CacheDataset, DataLoader, Dataset
from monai.inferers import SliceInferer, sliding_window_inference
from monai.losses import DiceCELoss
from torch import Tensor, nn

from benchmarks.plain_clms import DeepLabV2
from benchmarks.speed import volume_inputs
from benchmarks.speed.timing import DEVICE, measure_seconds


def _load_network(model: str) -> tuple[nn.Module, int]:
    """Return the network of the model directory `model`, without acceleration passes, and its input size."""
    config = json.loads((Path(model) / "configs/inference.json").read_text())
    if config["network_def"]["_target_"].endswith("DeepLabV2"):
        network = DeepLabV2()
    else:
        network = ConfigParser(config).get_parsed_content("network_def")
    # The baseline's DeepLabV2 has the same tensors in the same order, under other names.
    weights = torch.load(Path(model) / "models/model.pt").values()
    network.load_state_dict(dict(zip(network.state_dict(), weights, strict=True)))
    return network.to(DEVICE), config["size"]


def _create_preprocessing(keys: str | list[str], size: int) -> transforms.Compose:
    """Return transforms that load a volume as (1, slices, size, size), with each slice scaled to [-1, 1]."""
    scale_channels = transforms.ScaleIntensity(-1, 1, channel_wise=True)
    return transforms.Compose(
        [
            transforms.LoadImaged(keys, ensure_channel_first=True),
            transforms.Orientationd(keys, "IPL"),
            transforms.Lambdad("image", lambda image: scale_channels(image[0])[None], track_meta=False),
            transforms.Resized(keys, [-1, size, size], mode="trilinear"),
        ]
    )


def time_training(model: str, data: str, output: str, steps: int, batch_size: int, patch_size: int) -> dict[str, float]:
    start_time = time.perf_counter()
    keys = ["image", "label"]
    network, size = _load_network(model)
    slices = []
    for volume in Dataset(pd.read_csv(data).to_dict("records"), _create_preprocessing(keys, size)):
        for index in range(volume["image"].shape[1]):
            slices.append({key: volume[key][:, index] for key in keys})
    augmentation = transforms.Compose(
        [
            transforms.RandSpatialCropd(keys, patch_size),
            transforms.RandFlipd(keys, prob=0.5, spatial_axis=1),
            transforms.RandAffined(keys, prob=1, rotate_range=0.26, scale_range=(0.2, 0.2), translate_range=(10, 10)),
        ]
    )
    dataset = CacheDataset(slices, augmentation, progress=False)
    loader = DataLoader(dataset, num_workers=0, batch_size=batch_size, shuffle=True, drop_last=True)
    loss = DiceCELoss(sigmoid=True, batch=True)
    optimizer = torch.optim.Adam(network.parameters())
    for batch in islice(chain.from_iterable(repeat(loader)), steps):
        optimizer.zero_grad()
        loss(network(batch["image"].to(DEVICE).repeat(1, 3, 1, 1)), batch["label"].to(DEVICE)).backward()
        optimizer.step()
    torch.save(network.state_dict(), Path(output) / "model.pt")
    return {"seconds": time.perf_counter() - start_time}


@torch.no_grad()
def time_prediction(model: str, data: str, output: str) -> dict[str, float]:
    start_time = time.perf_counter()
    network, size = _load_network(model)
    network.eval()
    preprocessing = _create_preprocessing("image", size)
    inferer = SliceInferer(roi_size=[size, size], sw_batch_size=4)
    postprocessing = transforms.Compose(
        [
            transforms.Invertd("pred", preprocessing, "image", nearest_interp=False),
            transforms.AsDiscreted("pred", threshold=0.5),
            transforms.KeepLargestConnectedComponentd("pred", connectivity=1),
        ]
    )

    def predict_with_flip(slices: Tensor) -> Tensor:
        slices = slices.repeat(1, 3, 1, 1)
        return (network(slices).sigmoid() + network(slices.flip(3)).sigmoid().flip(3)) / 2

    for case in Dataset(pd.read_csv(data).to_dict("records"), preprocessing):
        probabilities = inferer(case["image"][None].to(DEVICE), predict_with_flip)[0].cpu()
        padded = torch.cat([probabilities[:, :1], probabilities, probabilities[:, -1:]], dim=1)
        smoothed = 0.6 * probabilities + 0.2 * (padded[:, :-2] + padded[:, 2:])
        mask = postprocessing({**case, "pred": smoothed})["pred"]
        transforms.SaveImage(output_dtype="uint8", print_log=False)(mask, filename=Path(output) / case["case"])
    return {"seconds": time.perf_counter() - start_time}


def time_evaluation(predictions: str, data: str) -> dict[str, Any]:
    """Also return the Dice, ASD and HD95 of each case as `scores`."""
    start_time = time.perf_counter()
    load_image = transforms.LoadImage(ensure_channel_first=True)
    scores = []
    for case in pd.read_csv(data).itertuples():
        prediction = load_image(Path(predictions) / f"{case.case}.nii.gz")[None]
        label = load_image(case.label)[None]
        options = {"include_background": True, "spacing": label.pixdim.tolist()}
        asd = metrics.compute_average_surface_distance(prediction, label, symmetric=True, **options)
        hd95 = metrics.compute_hausdorff_distance(prediction, label, percentile=95, **options)
        scores.append([float(metrics.compute_dice(prediction, label)), float(asd), float(hd95)])
    return {"seconds": time.perf_counter() - start_time, "scores": scores}


@torch.no_grad()
def time_volume_prediction(network_name: str, output: str) -> dict[str, float]:
    """Time sliding-window inference on a 3D volume, and save the label map in the directory `output`."""
    network = volume_inputs.create_network(network_name).eval()
    volume = volume_inputs.create_volume()

    def predict_labels() -> Tensor:
        batch = volume[None].to(DEVICE)
        logits = sliding_window_inference(batch, volume_inputs.PATCH_SIZE, 4, network, overlap=0.25, mode="gaussian")
        return logits.argmax(dim=1).cpu()

    seconds = measure_seconds(predict_labels, repeat_count=2)
    np.save(Path(output) / "labels.npy", predict_labels().numpy())
    return {"seconds": seconds}


def time_volume_tent_step(network_name: str) -> dict[str, float]:
    """Time a step that minimises the entropy over the parameters of the normalisation layers."""
    network = volume_inputs.create_network(network_name).requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, nn.GroupNorm | nn.BatchNorm3d):
            layer.requires_grad_(True)

    def compute_entropy(images: Tensor) -> Tensor:
        log_probabilities = network(images).log_softmax(dim=1)
        return -(log_probabilities.exp() * log_probabilities).sum(dim=1).mean()

    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return _time_volume_step(parameters, compute_entropy)


def time_volume_supervised_step(network_name: str) -> dict[str, float]:
    """Time a step of supervised training without augmentation. The label is the sign of the image."""
    network = volume_inputs.create_network(network_name)
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    return _time_volume_step(network.parameters(), lambda images: loss(network(images), (images > 0).long()))


def _time_volume_step(parameters: Iterable[nn.Parameter], compute_loss: Callable[[Tensor], Tensor]) -> dict[str, float]:
    """Return the median time of an Adam step on a batch of random patches."""
    volume = volume_inputs.create_volume()
    crop_patches = transforms.RandSpatialCropSamples(volume_inputs.PATCH_SIZE, volume_inputs.BATCH_SIZE)
    optimizer = torch.optim.Adam(parameters)

    def run_step() -> None:
        images = torch.stack([patch.as_tensor() for patch in crop_patches(volume)])
        optimizer.zero_grad()
        compute_loss(images.to(DEVICE)).backward()
        optimizer.step()

    return {"seconds": median(measure_seconds(run_step) for _ in range(volume_inputs.STEP_COUNT))}
