"""Train 3D bundles with stock MONAI only, as third-party models to import.

python -m benchmarks.stock_bundles --data prostate/manifest.csv --site runmc --network unet --output bundle
"""

import argparse
import copy
import json
from itertools import chain, islice, repeat
from pathlib import Path

import pandas as pd
import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.utils import set_determinism

PATCH_SIZE = [80, 80, 16]
SPACING_MM = [2.0, 2.0, 3.6]
NETWORKS = {
    "unet": {
        "_target_": "UNet",
        "spatial_dims": 3,
        "in_channels": 1,
        "out_channels": 2,
        "channels": [16, 32, 64, 128],
        "strides": [[2, 2, 1], 2, 2],
        "num_res_units": 2,
    },
    "segresnet": {"_target_": "SegResNet", "in_channels": 1, "out_channels": 1, "init_filters": 8},
}
TRAINING_STEPS = {"unet": 700, "segresnet": 300}  # a few core-minutes each
INTENSITY_TRANSFORMS = {
    "unet": {"_target_": "NormalizeIntensityd", "keys": "image"},
    "segresnet": {"_target_": "ScaleIntensityd", "keys": "image"},
}


def create_inference_config(
    network: dict, scaling: dict, patch_size: list[int] = PATCH_SIZE, spacing: list[float] = SPACING_MM
) -> dict:
    """Return an inference config in the style of the MONAI model zoo, with the component `scaling` for intensities."""
    sigmoid = network["out_channels"] == 1
    discretisation = {"threshold": 0.5} if sigmoid else {"argmax": True}
    return {
        "imports": ["$import glob"],
        "dataset_dir": "/data/prostate",
        "output_dir": "/results",
        "keys": ["image"],
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "network_def": network,
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [
                {"_target_": "LoadImaged", "keys": "@keys"},
                {"_target_": "EnsureChannelFirstd", "keys": "@keys"},
                {"_target_": "Orientationd", "keys": "@keys", "axcodes": "RAS"},
                {"_target_": "Spacingd", "keys": "@keys", "pixdim": spacing, "mode": "bilinear"},
                scaling,
            ],
        },
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": patch_size, "sw_batch_size": 4, "overlap": 0.25},
        "postprocessing": {
            "_target_": "Compose",
            "transforms": [
                {"_target_": "Activationsd", "keys": "pred", "sigmoid": sigmoid, "softmax": not sigmoid},
                {
                    "_target_": "Invertd",
                    "keys": "pred",
                    "transform": "@preprocessing",
                    "orig_keys": "image",
                    "nearest_interp": False,
                },
                {"_target_": "AsDiscreted", "keys": "pred", **discretisation},
                {"_target_": "KeepLargestConnectedComponentd", "keys": "pred"},
                {"_target_": "SaveImaged", "keys": "pred", "output_dir": "@output_dir"},
            ],
        },
    }


def write_bundle(output_directory: Path, config: dict, network: torch.nn.Module, channel_names: list[str]) -> Path:
    metadata = {"network_data_format": {"outputs": {"pred": {"channel_def": dict(enumerate(channel_names))}}}}
    for name in ("configs", "models"):
        (output_directory / name).mkdir(parents=True, exist_ok=True)
    (output_directory / "configs" / "inference.json").write_text(json.dumps(config, indent=2))
    (output_directory / "configs" / "metadata.json").write_text(json.dumps(metadata, indent=2))
    torch.save(network.state_dict(), output_directory / "models" / "model.pt")
    return output_directory


def predict_stock_mask(bundle: Path, image: Path | list[Path]) -> torch.Tensor:
    """Return the mask (1, *spatial) that stock MONAI predicts for `image` with `bundle`, without saving it."""
    parser = ConfigParser(json.loads((bundle / "configs" / "inference.json").read_text()))
    steps = parser["postprocessing#transforms"]
    parser["postprocessing#transforms"] = [step for step in steps if "output_dir" not in step]
    network, preprocessing, inferer, postprocessing = map(
        parser.get_parsed_content, ("network_def", "preprocessing", "inferer", "postprocessing")
    )
    network.load_state_dict(torch.load(bundle / "models" / "model.pt"))
    data = preprocessing({"image": image})
    with torch.no_grad():
        data["pred"] = inferer(data["image"][None], network.eval())[0]
        return postprocessing(data)["pred"].as_tensor()


def train_bundle(cases: list[dict], network_name: str, output_directory: Path) -> Path:
    """Train one of `NETWORKS` on `cases`, each with the paths `image` and `label`, and write it as a bundle."""
    config = create_inference_config(NETWORKS[network_name], INTENSITY_TRANSFORMS[network_name])
    step_count = TRAINING_STEPS[network_name]
    set_determinism(0)
    keys = ["image", "label"]
    parser = ConfigParser({**copy.deepcopy(config), "keys": keys})
    parser["preprocessing#transforms#3#mode"] = ["bilinear", "nearest"]  # of Spacingd
    augmentation = [
        transforms.SpatialPadd(keys, PATCH_SIZE),
        transforms.RandCropByPosNegLabeld(keys, "label", PATCH_SIZE, pos=2, neg=1, num_samples=2),
        transforms.RandFlipd(keys, prob=0.5, spatial_axis=0),
        transforms.RandAffined(
            keys, prob=0.5, rotate_range=(0, 0, 0.2), scale_range=(0.2, 0.2, 0), mode=["bilinear", "nearest"]
        ),
    ]
    transform = transforms.Compose([*parser.get_parsed_content("preprocessing").transforms, *augmentation])
    loader = DataLoader(CacheDataset(cases, transform, progress=False), shuffle=True)
    network = parser.get_parsed_content("network_def").to(memory_format=torch.channels_last_3d)
    sigmoid = config["network_def"]["out_channels"] == 1
    loss = DiceCELoss(
        include_background=sigmoid, to_onehot_y=not sigmoid, sigmoid=sigmoid, softmax=not sigmoid, batch=True
    )
    optimizer = torch.optim.Adam(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=step_count, pct_start=0.1)
    for batch in islice(chain.from_iterable(repeat(loader)), step_count):
        optimizer.zero_grad()
        loss(network(batch["image"].as_tensor()), batch["label"].as_tensor()).backward()
        optimizer.step()
        scheduler.step()
    return write_bundle(output_directory, config, network, ["prostate"] if sigmoid else ["background", "prostate"])


def read_training_cases(manifest_path: Path, site: str) -> list[dict]:
    """Return the `image` and `label` paths of the `train` split of `site`."""
    rows = pd.read_csv(manifest_path).query("site == @site and split == 'train'").to_dict("records")
    return [{key: str(manifest_path.parent / row[key]) for key in ("image", "label")} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--site", required=True)
    parser.add_argument("--network", choices=NETWORKS, required=True)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    train_bundle(read_training_cases(arguments.data, arguments.site), arguments.network, arguments.output)


if __name__ == "__main__":
    main()
