"""Tiny nnU-Net results directories and scans, and stock nnU-Net's predictions for them."""

import copy
import json
import warnings

import nibabel as nib
import numpy as np
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from safetensors.torch import save_file

from clms_monai.interop.nnunet.checkpoint import STATE_TENSOR

LABELS = {"background": 0, "organ": 1, "lesion": 2}
REGIONS = {"background": 0, "whole": [1, 2], "core": 2}
FILTER_FUNCTION = "remove_all_but_largest_component_from_segmentation"
_CT_PROPERTIES = {"mean": 150.0, "std": 80.0, "percentile_00_5": 40.0, "percentile_99_5": 290.0}


def create_configuration(
    *, patch_size=(8, 16, 24), spacing=(3.0, 1.5, 1.5), schemes=("ZScoreNormalization",), **changes
):
    """Return an entry of the plans' `configurations`. Its kernels and strides differ between axes."""
    dims = len(patch_size)
    resampler = {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None}
    arguments = {
        "n_stages": 3,
        "features_per_stage": [8, 16, 32],
        "conv_op": f"torch.nn.modules.conv.Conv{dims}d",
        "kernel_sizes": [[1, 3, 3][-dims:], [3] * dims, [3] * dims],
        "strides": [[1] * dims, [1, 2, 2][-dims:], [2, 1, 2][-dims:]],
        "n_conv_per_stage": [1, 1, 1],
        "n_conv_per_stage_decoder": [1, 1],
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dims}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "data_identifier": "preprocessed",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "batch_dice": True,
        "patch_size": list(patch_size),
        "spacing": list(spacing),
        "normalization_schemes": list(schemes),
        "use_mask_for_norm": [False] * len(schemes),
        **{f"resampling_fn_{name}": "resample_data_or_seg_to_shape" for name in ("data", "seg", "probabilities")},
        "resampling_fn_data_kwargs": resampler | {"order": 3},
        "resampling_fn_seg_kwargs": resampler | {"is_seg": True},
        "resampling_fn_probabilities_kwargs": resampler,
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
        **changes,
    }


def to_residual_encoder(configuration):
    result = copy.deepcopy(configuration)
    architecture = result["architecture"]
    architecture["network_class_name"] = "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet"
    architecture["arch_kwargs"]["n_blocks_per_stage"] = architecture["arch_kwargs"].pop("n_conv_per_stage")
    return result


def to_old_format(configuration):
    """Return `configuration` as nnU-Net wrote it before 2.3.1."""
    result = dict(configuration)
    arguments = result.pop("architecture")["arch_kwargs"]
    return result | {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": arguments["features_per_stage"][0],
        "unet_max_num_features": 320,
        "num_pool_per_axis": [1, 1, 2],
        "n_conv_per_stage_encoder": arguments["n_conv_per_stage"],
        "n_conv_per_stage_decoder": arguments["n_conv_per_stage_decoder"],
        "pool_op_kernel_sizes": arguments["strides"],
        "conv_kernel_sizes": arguments["kernel_sizes"],
    }


def create_plans(configurations=None, *, reader="SimpleITKIO", transpose=(0, 1, 2)):
    return {
        "dataset_name": "Dataset001_Tiny",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "configurations": configurations or {"3d_fullres": create_configuration()},
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(channel): _CT_PROPERTIES for channel in range(3)},
    }


def create_dataset(labels=LABELS, *, channel_count=1, **entries):
    channel_names = {str(channel): f"sequence_{channel}" for channel in range(channel_count)}
    return {"channel_names": channel_names, "labels": labels, "numTraining": 5, "file_ending": ".nii.gz", **entries}


def write_results(directory, plans=None, dataset=None, *, folds=("all",), **checkpoint_entries):
    """Write a results directory with random weights for the last configuration in `plans`, and return it."""
    plans = plans or create_plans()
    dataset = dataset or create_dataset()
    directory.mkdir(parents=True)
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset))
    name = list(plans["configurations"])[-1]
    manager = PlansManager(plans)
    with warnings.catch_warnings(action="ignore"):
        architecture = manager.get_configuration(name).configuration["architecture"]
    channel_counts = len(dataset["channel_names"]), manager.get_label_manager(dataset).num_segmentation_heads
    for seed, fold in enumerate(folds):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            network = get_network_from_plans(*architecture.values(), *channel_counts)
        checkpoint = {
            "network_weights": network.state_dict(),
            "trainer_name": "nnUNetTrainer",
            "init_args": {"configuration": name, "device": torch.device("cpu")},
            "inference_allowed_mirroring_axes": None,
            "_best_ema": np.float32(0.5),
        }
        (directory / f"fold_{fold}").mkdir()
        torch.save(checkpoint | checkpoint_entries, directory / f"fold_{fold}" / "checkpoint_final.pth")
    return directory


def edit_json(path, keys, value):
    """Set the entry at the sequence of nested `keys` in the JSON file `path`."""
    content = entry = json.loads(path.read_text())
    for key in keys[:-1]:
        entry = entry[key]
    entry[keys[-1]] = value
    path.write_text(json.dumps(content))


def convert_to_safetensors(path):
    """Replace the `.pth` checkpoint at `path` by one in the format of nnU-Net 2.9, and return its path."""
    checkpoint = torch.load(path, weights_only=False)
    stored_names = {}
    tensors = {}
    items = []
    for name, tensor in checkpoint["network_weights"].items():
        stored_name = stored_names.setdefault(tensor.data_ptr(), name)
        tensors[stored_name] = tensor
        items.append([name, {"$type": "tensor", "name": stored_name}])
    axes = checkpoint["inference_allowed_mirroring_axes"]
    state = {
        "network_weights": {"$type": "OrderedDict", "items": items},
        "trainer_name": checkpoint["trainer_name"],
        "init_args": {
            "configuration": checkpoint["init_args"]["configuration"],
            "device": {"$type": "torch.device", "value": "cpu"},
        },
        "inference_allowed_mirroring_axes": axes and {"$type": "tuple", "items": list(axes)},
    }
    tensors[STATE_TENSOR] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    save_file(tensors, path.with_suffix(".safetensors"))
    path.unlink()
    return path.with_suffix(".safetensors")


def draw_phantom(seed, shape=(30, 26, 12), channel_count=1):
    """Return an image (C, *shape) with a margin of zeros, and a label with an organ, its lesion and a satellite."""
    rng = np.random.default_rng(seed)
    position = np.stack(np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij"), axis=-1)
    centre = rng.uniform(-0.1, 0.1, len(shape)) - 0.15
    distance = np.linalg.norm(position - centre, axis=-1)
    label = (distance < 0.7).astype(np.uint8) + (distance < 0.42)
    label[np.linalg.norm(position - 0.65, axis=-1) < 0.25] = 1
    contrasts = np.array([[60, 160, 280], [200, 100, 30], [50, 200, 120]])[:channel_count]
    image = contrasts[:, label] + rng.normal(0, 8, (channel_count, *shape))
    image[:, :2] = 0
    image[:, :6, -5:] = 0
    return image.astype(np.float32), label


def write_case(directory, seed=0, *, affine=None, shape=(30, 26, 12), channel_count=1):
    """Write a phantom as one NIfTI file a channel, and return their paths and the label."""
    image, label = draw_phantom(seed, shape, channel_count)
    affine = np.diag([1.1, 1.3, 2.4, 1]) if affine is None else affine
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"case{seed}_{channel:04d}.nii.gz" for channel in range(channel_count)]
    for path, channel in zip(paths, image, strict=True):
        nib.save(nib.Nifti1Image(channel, affine), path)
    return paths, label


def predict_with_stock(results, image_paths, output_path, folds=("all",)):
    """Write stock nnU-Net's mask for one case to `output_path`, and return that."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    thread_count = torch.get_num_threads()
    with warnings.catch_warnings(action="ignore"):
        predictor.initialize_from_trained_model_folder(str(results), folds)
        reader = predictor.plans_manager.image_reader_writer_class()
        image, properties = reader.read_images(list(map(str, image_paths)))
        reader.write_seg(predictor.predict_single_npy_array(image, properties), str(output_path), properties)
    torch.set_num_threads(thread_count)
    return output_path


def read_array(path):
    return np.asarray(nib.load(path).dataobj)


def compute_dice(actual, expected, values):
    """Return the Dice of two label maps for each of `values`, which must occur."""
    masks = [(np.asarray(actual) == value, np.asarray(expected) == value) for value in values]
    assert all(second.any() for _, second in masks)
    return [2 * (first & second).sum() / (first.sum() + second.sum()) for first, second in masks]
