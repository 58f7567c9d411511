"""Tiny bundles whose configs have the same structure as those of the MONAI model zoo, with random weights."""

import copy
import json
import sys
from contextlib import chdir
from unittest.mock import patch

import nibabel as nib
import numpy as np
import torch
from monai.bundle import ConfigParser

UNET = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 3, "channels": [4, 8], "strides": [2]}
SEGRESNET = {"_target_": "SegResNet", "in_channels": 1, "out_channels": 3, "blocks_down": [1, 1], "blocks_up": [1]}
CLASS_TABLE = {"0": "background", "1": "gland", "2": "wall"}
PHASES = ["artery", "vein", "excret"]
CONCATENATION_SCRIPT = """
import numpy as np
from monai.transforms import MapTransform


class Concatenate(MapTransform):
    def __call__(self, data):
        header = data[f"{self.keys[0]}_meta_dict"]
        return {**data, "image": np.concatenate([data[key] for key in self.keys]), "image_meta_dict": header}
"""


def image_step(name, **arguments):
    return {"_target_": name, "keys": "image", **arguments}


def pred_step(name, **arguments):
    return {"_target_": name, "keys": "pred", **arguments}


SOFTMAX = pred_step("Activationsd", softmax=True)
SIGMOID = pred_step("Activationsd", sigmoid=True)
ARGMAX = pred_step("AsDiscreted", argmax=True)
THRESHOLD = pred_step("AsDiscreted", threshold=0.5)
INVERT = pred_step("Invertd", transform="@preprocessing", orig_keys="image", nearest_interp=False)
LOAD = [image_step("LoadImaged"), image_step("EnsureChannelFirstd")]
RESAMPLE = [image_step("Orientationd", axcodes="RAS"), image_step("Spacingd", pixdim=[1.5, 1.5, 2], mode="bilinear")]
SCALE = image_step("ScaleIntensityRanged", a_min=0, a_max=200, b_min=-4, b_max=4)
BRATS_LABELS = "$lambda x: torch.where(x[[2]] > 0, 4, torch.where(x[[0]] > 0, 1, 2 * x[[1]].long()))"


def create_config(
    network=UNET, preprocessing=(*LOAD, *RESAMPLE, SCALE), postprocessing=(SOFTMAX, INVERT, ARGMAX), **items
):
    config = {
        "bundle_root": ".",
        "network_def": network,
        "preprocessing": {"_target_": "Compose", "transforms": list(preprocessing)},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 8], "sw_batch_size": 2},
        "postprocessing": {"_target_": "Compose", "transforms": list(postprocessing)},
        **items,
    }
    return json.loads(json.dumps(config))


def write_bundle(directory, config, pred_format=None, *, stock_config=None, weights_name="model.pt", files=None):
    """Write a bundle. `stock_config` is the equivalent of a `config` that stock MONAI cannot build here."""
    files = {
        "configs/inference.json": json.dumps(config),
        "configs/stock.json": json.dumps(stock_config or config),
        "configs/metadata.json": json.dumps(
            {"network_data_format": {"outputs": {"pred": pred_format or {"channel_def": CLASS_TABLE}}}}
        ),
        **(files or {}),
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    (directory / "models").mkdir(exist_ok=True)
    torch.manual_seed(0)
    (network,) = build_stock_items(directory, "network_def")
    torch.save(network.state_dict(), directory / "models" / weights_name)
    return directory


def build_stock_items(bundle, *item_ids):
    parser = ConfigParser(json.loads((bundle / "configs/stock.json").read_text()))
    with chdir(bundle), patch.object(sys, "path", [str(bundle), *sys.path]):
        items = [parser.get_parsed_content(item_id) for item_id in item_ids]
    for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
        del sys.modules[name]
    return items


@torch.no_grad()
def predict_with_stock_monai(bundle, data):
    """Return the output (channels, *spatial) of the bundle's own components for `data`, which holds paths."""
    item_ids = ("network_def", "preprocessing", "inferer", "postprocessing")
    network, preprocessing, inferer, postprocessing = build_stock_items(bundle, *item_ids)
    network.load_state_dict(torch.load(next((bundle / "models").glob("model*.pt"))))
    data = preprocessing(data)
    logits = inferer(data["image"][None], network.eval())[0]
    return np.asarray(postprocessing({**data, "pred": logits})["pred"])


def write_scan(path, shape=(20, 14, 6), seed=0):
    x, y, z = np.indices(shape)
    voxels = 100 + 70 * np.sin(x / 2 + z + seed) * np.cos(y / 3 - seed) + x
    nib.save(nib.Nifti1Image(voxels.astype(np.float32), np.diag([-1.2, 1.7, 3, 1])), path)
    return path


def write_dints_bundle(directory):
    """The architecture is in a second file of NumPy arrays, and the config names a GPU."""
    block_count = 2
    architecture = {
        "node_a": np.ones((block_count + 1, 2), int),
        "code_a": np.ones((block_count, 4)),
        "code_c": np.zeros((block_count, 4), int),
    }
    (directory / "models").mkdir(parents=True)
    torch.save(architecture, directory / "models/search_code.pt")
    space = {"_target_": "monai.networks.nets.TopologyInstance", "num_blocks": block_count, "num_depths": 2}
    space |= {"channel_mul": 0.125, "arch_code": ["$@arch['code_a']", "$@arch['code_c']"]}
    network = {"_target_": "monai.networks.nets.DiNTS", "dints_space": "@space", "in_channels": 1, "num_classes": 3}
    network["node_a"] = "$torch.from_numpy(@arch['node_a'])"
    stock_config = create_config(network, space=space, arch_path="$@bundle_root + '/models/search_code.pt'")
    config = copy.deepcopy(stock_config)
    stock_config["arch"] = "$torch.load(@arch_path, weights_only=False)"
    config["arch"] = "$torch.load(@arch_path, map_location=torch.device('cuda'))"
    config["space"]["device"] = "$torch.device('cuda')"
    return write_bundle(directory, config, stock_config=stock_config)


def write_swin_unetr_bundle(directory):
    """It needs the `itk` package, and passes an argument that MONAI has removed."""
    network = {"_target_": "SwinUNETR", "in_channels": 1, "out_channels": 3, "feature_size": 12, "depths": [1, 1, 1, 1]}
    network["window_size"] = 2
    stock_config = create_config(network, inferer={"_target_": "SlidingWindowInferer", "roi_size": [64, 32, 32]})
    config = copy.deepcopy(stock_config)
    config["network_def"]["img_size"] = 32
    config["preprocessing"]["transforms"][0]["reader"] = "ITKReader"
    return write_bundle(directory, config, stock_config=stock_config)


def write_pediatric_bundle(directory):
    """It needs the `itk` package, has a `label_def`, and loads weights with another name."""
    crop = image_step("CropForegroundd", source_key="image", mode=["minimum"])
    handlers = [{"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/model_tuned.pt'"}]
    stock_config = create_config(preprocessing=[*LOAD, *RESAMPLE, SCALE, crop], handlers=handlers)
    config = copy.deepcopy(stock_config)
    config["preprocessing"]["transforms"][0]["reader"] = "ITKReader"
    pred_format = {"label_def": CLASS_TABLE}
    return write_bundle(directory, config, pred_format, stock_config=stock_config, weights_name="model_tuned.pt")


def write_renal_bundle(directory):
    """A script concatenates three inputs, and the first sigmoid channel is the background."""
    loading = [{**step, "keys": PHASES} for step in (*LOAD, *RESAMPLE)]
    loading[0]["image_only"] = False
    preprocessing = [*loading, {"_target_": "scripts.joining.Concatenate", "keys": PHASES}, SCALE]
    postprocessing = [{**INVERT, "orig_keys": PHASES[0]}, SIGMOID, INVERT, THRESHOLD]
    config = create_config({**UNET, "in_channels": 3}, preprocessing, postprocessing)
    return write_bundle(directory, config, files={"scripts/joining.py": CONCATENATION_SCRIPT})


def write_template_bundle(directory):
    """The network gets the whole scan, and the keys are expressions."""
    preprocessing = [{**step, "keys": "@image"} for step in (*LOAD, SCALE)]
    items = {"inferer": {"_target_": "SimpleInferer"}, "image": "$monai.utils.CommonKeys.IMAGE"}
    network = {**UNET, "channels": [4, 4, 4], "strides": [[2, 2, 1], 2], "norm": "batch"}
    return write_bundle(directory, create_config(network, preprocessing, [SOFTMAX, ARGMAX], **items))


def write_brats_bundle(directory):
    """It takes a list of files, and paints overlapping regions with the values 1, 2 and 4."""
    postprocessing = [SIGMOID, INVERT, THRESHOLD, pred_step("Lambdad", func=BRATS_LABELS)]
    config = create_config({**SEGRESNET, "in_channels": 3}, [LOAD[0], SCALE], postprocessing)
    return write_bundle(directory, config, {"channel_def": {"0": "core", "1": "whole", "2": "enhancing"}})


def write_spleen_bundle(directory):
    return write_bundle(directory, create_config())


def write_whole_body_bundle(directory):
    """It inverts the label map, and its inferer names a device."""
    inferer = {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 8], "mode": "gaussian"}
    inferer |= {"padding_mode": "replicate", "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')"}
    postprocessing = [SOFTMAX, ARGMAX, {**INVERT, "nearest_interp": True}]
    return write_bundle(directory, create_config(SEGRESNET, postprocessing=postprocessing, inferer=inferer))


def write_ventricular_bundle(directory):
    inferer = {"_target_": "SliceInferer", "roi_size": [16, 16], "spatial_dim": 2}
    return write_bundle(directory, create_config({**UNET, "spatial_dims": 2}, [*LOAD, SCALE], inferer=inferer))


def write_prostate_bundle(directory):
    """It inverts the label map bilinearly. The right mask is that of nearest-neighbour interpolation."""
    stock_config = create_config(postprocessing=[ARGMAX, {**INVERT, "nearest_interp": True}])
    return write_bundle(directory, create_config(postprocessing=[ARGMAX, INVERT]), stock_config=stock_config)


def write_endoscopic_bundle(directory):
    """It takes colour images, and keeps the foreground channel of a one-hot mask."""
    preprocessing = [LOAD[0], image_step("EnsureChannelFirstd", channel_dim=-1)]
    preprocessing += [image_step("Resized", spatial_size=[24, 16], mode="bilinear"), SCALE]
    postprocessing = [INVERT, {**ARGMAX, "to_onehot": 2}, pred_step("Lambdad", func="$lambda x: x[1:]")]
    network = {**UNET, "spatial_dims": 2, "in_channels": 3, "out_channels": 2}
    config = create_config(network, preprocessing, postprocessing, inferer={"_target_": "SimpleInferer"})
    return write_bundle(directory, config, {"channel_def": {"0": "background", "1": "tool"}})
