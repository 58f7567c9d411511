"""The templates of inference.json and evaluate.json."""

from itertools import combinations

from bundles.template.common import COHORT, create_component, create_config
from bundles.template.tasks import Config, Task
from clms_monai.config.options import EvaluateOptions, PredictOptions


def create_inference_config(task: Task) -> Config:
    # The inferer takes `batch_size`.
    options = [name for name in PredictOptions.model_fields if name != "batch_size"]
    items = {
        # MONAI's tools open a model directory without data.
        "initialize": ["$@bundle_config.prepare() if @data is not None else None"],
        "data": "@dataset_dir",
        "bundle_root": ".",
        "dataset_dir": None,
        "size": None,
        "network_def": None,
        "preprocessing": None,
        "inferer": _create_inferer(task, "SliceWindowInferer", overlap=0.25),
        "postprocessing": _create_postprocessing(task, smooths_slices=task.smooths_slices),
        "dataset": COHORT,
        "evaluator": create_component(
            "Prediction",
            *options,
            "preprocessing",
            "inferer",
            "postprocessing",
            network="@network_def",
            settings="$@bundle_config.to_json('network_def', 'preprocessing', 'inferer', 'postprocessing')",
            _disabled_="$@data is None",
        ),
    }
    description = "Segments scans. Training fills in size, network_def and preprocessing, and stores this in the model."
    return create_config("predict", description, "evaluator", items)


def create_3d_inference_overlay(task: Task) -> Config:
    return {
        "_desc_": "Training with spatial_dims=3 stores these items in the model, instead of those of inference.json.",
        "inferer": _create_inferer(task, "VolumeWindowInferer", overlap=0.5),
        "postprocessing": _create_postprocessing(task, smooths_slices=False),
    }


def _create_inferer(task: Task, class_name: str, *, overlap: float) -> Config:
    flips = [list(axes) for count in (1, 2) for axes in combinations(task.flips, count)]
    return create_component(class_name, roi_size="@size", sw_batch_size="@batch_size", overlap=overlap, flips=flips)


def _create_postprocessing(task: Task, *, smooths_slices: bool) -> Config:
    transform_names = ["RestoreGridd", "MostLikelyClassd"]
    if smooths_slices:
        transform_names.insert(0, "SmoothSlicesd")
    if task.keeps_main_component:
        transform_names.append("KeepMainComponentd")
    transforms = [create_component(name, keys="pred") for name in transform_names]
    return {"_target_": "monai.transforms.Compose", "transforms": transforms}


def create_evaluate_config(task: Task) -> Config:
    items = {
        "plane": task.evaluation_plane,
        "metrics": create_component("VolumeMetrics", percentile=95, surface_tolerance_mm=2.0),
        "evaluation": create_component("Evaluation", *EvaluateOptions.model_fields, "metrics"),
    }
    description = "Scores masks against labels: 3D Dice, and ASD and HD95 in millimetres, among others."
    return create_config("evaluate", description, "evaluation", items)
