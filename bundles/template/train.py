"""The template of train.json."""

from bundles.template.common import COHORT, RUNNER, create_component, create_config
from bundles.template.tasks import Config, Preset, Task
from bundles.template.train_3d import create_3d_overrides

_IMAGE_AND_LABEL = ["image", "label"]


def create_train_config(name: str, task: Task) -> Config:
    has_classifier = task.presets["full"].classifier is not None
    items: Config = {
        "classes": task.classes,
        "label_map": task.label_map,
        **task.extra_items,
        "presets": {preset_name: _create_preset(preset) for preset_name, preset in task.presets.items()},
        "recipes": _create_recipes(task),
        "dimension_overrides": _create_dimension_overrides(task),
        "preset_def": "%presets::full",
        "recipe_def": "%recipes::robust",
        "size": "@preset_def::size",
        "flips": task.flips,
        **_create_input_items(task),
        "out_channels": "$1 if len(@classes) == 1 else len(@classes) + 1",
        "cohort": COHORT,
        "network_def": "@preset_def::network",
        "resampling": _create_resampling(task),
        "preprocessing": {"_target_": "monai.transforms.Compose", "transforms": _create_preprocessing(task)},
        "method_def": _create_method(task),
    }
    training = create_component(
        "SourceTraining",
        "bundle_root",
        "cohort",
        "classes",
        "label_map",
        "pretrained",
        method="@method_def",
        runner=RUNNER,
        explicit_flips="$@bundle_config.is_overridden('flips')",
        definitions="$@bundle_config.to_json('size', 'network_def', 'preprocessing')",
        settings="$@bundle_config.to_json('method_def')",
        facts={
            "task": name,
            "preset": "@preset",
            "recipe": "@recipe",
            "window": "@preset_def::window",
            "flips": "@flips",
        },
    )
    if task.size_priors is not None:
        training["size_priors"] = "@recipe_def::size_priors"
    if has_classifier:
        items |= _create_classifier_items()
        training["classifier"] = "@classifier_training"
    description = f"Trains a model for {task.subject} on labelled scans, and writes a model directory."
    return create_config("train", description, "training", items | {"training": training})


def _create_dimension_overrides(task: Task) -> Config:
    """Return, for each supported `spatial_dims`, the items that replace the config's own, by id.

    A row may set any item, such as `network_def`, `preprocessing`, `method_def#chunk` or `presets#compact#steps`.
    The user's overrides apply on top of it.
    """
    if not task.is_volumetric:
        return {"2": {}}
    return {"2": {}, "3": create_3d_overrides()}


def _create_preset(preset: Preset) -> Config:
    row: Config = {key: getattr(preset, key) for key in ("size", "window", "steps", "epochs", "batch_size", "lr")}
    if preset.classifier is not None:
        row["classifier"] = preset.classifier
    row["network"] = preset.network | {"in_channels": "@in_channels", "out_channels": "@out_channels"}
    return row


def _create_recipes(task: Task) -> Config:
    robust: Config = {"scaling": "percentile", "crop_padding": True, "appearance": 1.0}
    paper: Config = {"scaling": "slice", "crop_padding": False, "appearance": 0.0}
    if task.is_volumetric:
        robust["spacing"] = "$@cohort.spacing_to_fill(@size, @plane)"
        paper["spacing"] = task.paper_spacing
    if task.size_priors is not None:
        robust |= {"dice": 1.0, "size_priors": None}
        paper |= {"scaling": "z_score", "dice": 0.0, "size_priors": task.size_priors}
    return {"robust": robust, "paper": paper}


def _create_input_items(task: Task) -> Config:
    if not task.is_volumetric:
        return {"channels": 3, "in_channels": 3}
    return {
        "plane": task.plane,
        "channels": "$@cohort.sequences",
        "in_channels": "$3 if @channels == 1 else @channels" if task.repeats_grey_channel else "@channels",
    }


def _create_preprocessing(task: Task) -> list[Config | str]:
    orient = create_component("OrientSlicesd", keys=_IMAGE_AND_LABEL)
    if task.is_volumetric:
        orient["plane"] = "@plane"
    transforms = [
        create_component("LoadScand", keys="image", channels="@channels"),
        orient,
        create_component("CropPaddingd", keys=_IMAGE_AND_LABEL, _disabled_="$not @recipe_def::crop_padding"),
    ]
    if task.ct_window is not None:
        lower, upper = task.ct_window
        transforms.append(create_component("WindowCTd", keys="image", lower=lower, upper=upper))
    scale = create_component("ScaleSlicesd", keys="image", mode="@recipe_def::scaling", colour=not task.is_volumetric)
    return [*transforms, scale, "@resampling"]


def _create_resampling(task: Task) -> Config:
    resampling = create_component("ResampleSlicesd", keys=_IMAGE_AND_LABEL, size="@size")
    if task.is_volumetric:
        resampling["spacing"] = "@recipe_def::spacing"
    return resampling


def _create_method(task: Task) -> Config:
    dice_weight = 1.0 if task.size_priors is None else "@recipe_def::dice"
    return create_component(
        "Supervised",
        steps="$@steps or @preset_def::steps",
        epochs="@preset_def::epochs",
        batch_size="$@batch_size or @preset_def::batch_size",
        chunk=task.chunk,
        loss=create_component("ConsistencyLoss", dice=dice_weight, batch=True, smooth=1.0),
        optimizer={"_target_": "torch.optim.Adam", "_mode_": "callable", "lr": "@preset_def::lr", "fused": True},
        geometry=create_component("RandomGeometry", flips="@flips", degrees=task.degrees, zoom=task.zoom, shift=0.08),
        appearance=create_component("RandomAppearance", strength="@recipe_def::appearance"),
    )


def _create_classifier_items() -> Config:
    return {
        "classifier_def": create_component(
            "MaskClassifier",
            in_channels="$len(@classes)",
            backbone="resnet18",
            stages="@preset_def::classifier::stages",
        ),
        "classifier_training": create_component(
            "ClassifierTraining",
            network="$@bundle_config.to_json('classifier_def')['classifier_def']",
            window="@preset_def::classifier::window",
            steps="$@steps or @preset_def::classifier::steps",
            batch_size="$@batch_size or @preset_def::classifier::batch_size",
            lr=1e-3,
        ),
    }
