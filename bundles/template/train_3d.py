"""The items of train.json that differ for a 3D network."""

from bundles.template.common import create_component
from bundles.template.tasks import Config

_NETWORK = {
    "_target_": "monai.networks.nets.DynUNet",
    "spatial_dims": 3,
    "in_channels": "@in_channels",
    "out_channels": "@out_channels",
    "kernel_size": "$@topology['kernel_sizes']",
    "strides": "$@topology['strides']",
    "upsample_kernel_size": "$@topology['strides'][1:]",
    "filters": "@preset_def::filters",
    "norm_name": "batch",
}
_PRESETS: dict[str, Config] = {
    "full": {
        "scan_voxels": 256**3,
        "patch_voxels": 128**3,
        "filters": [32, 64, 128, 256, 320, 320],
        "steps": 25_000,
        "lr": 1e-3,
    },
    "compact": {
        "scan_voxels": 175_000,
        "patch_voxels": 64 * 64 * 16,
        "filters": [8, 16, 32, 64, 96],
        "steps": 1200,
        "lr": 8e-3,
    },
}
_PLANNED_SPACING = "$@planner.plan_spacing(@preset_def::scan_voxels)"
_PLANNED_SIZE = "$@planner.plan_patch_size(@recipe_def::spacing, @preset_def::patch_voxels)"


def create_3d_overrides() -> Config:
    """Return the row of `dimension_overrides`: items by id."""
    resampling = create_component(
        "ResampleVolumed",
        keys=["image", "label"],
        shape="$@planner.compute_shape(@recipe_def::spacing)",
        spacing="$@recipe_def::spacing if @planner.spacing_known else None",
    )
    presets = {
        name: {"size": _PLANNED_SIZE, **preset, "epochs": None, "batch_size": 2, "network": _NETWORK}
        for name, preset in _PRESETS.items()
    }
    return {
        "planner": "$@cohort.create_planner(@plane)",
        "topology": "$clms_monai.plan_topology(@recipe_def::spacing, @size, len(@preset_def::filters))",
        "presets": presets,
        "size": "$[@preset_def::size] * 3 if isinstance(@preset_def::size, int) else @preset_def::size",
        "recipes#robust#spacing": _PLANNED_SPACING,
        "recipes#paper#spacing": _PLANNED_SPACING,
        "in_channels": "@channels",
        "resampling": resampling,
        "method_def#foreground_fraction": 0.5,
        "training#facts#window": None,
        "training#spatial_dims": 3,
    }
