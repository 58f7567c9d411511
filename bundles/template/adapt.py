"""The template of adapt.json."""

from bundles.template.common import COHORT, RUNNER, create_component, create_config
from bundles.template.tasks import Config, Task
from clms_monai.methods import METHODS

_PRESETS = {
    "full": {
        "generator": [64, 128, 256, 512, 512, 512, 512],
        "generator_3d": [32, 64, 128, 128],
        "patch_size": 128,
        "clms_steps": None,
        "supervised_steps": None,
    },
    "compact": {
        "generator": [16, 32, 64, 64, 64],
        "generator_3d": [8, 16, 32, 32],
        "patch_size": 64,
        "clms_steps": 400,
        "supervised_steps": 200,
    },
}
_CLMS_PLUS_SETTINGS = {
    "steps": "$@steps or 120",
    "round_steps": 40,
    "translate": True,
    "reestimate": True,
    "whole_scans": True,
    "hold_volume": True,
    "confidence": 0.8,
    "mixing": 0.7,
    "averaging": 0.95,
    "replay": 0.1,
    "chunk": None,
    "appearance": create_component("RandomAppearance"),
    "optimizer": {"_target_": "torch.optim.AdamW", "_mode_": "callable", "lr": 2e-4, "fused": True},
}
_GENERATOR = create_component(
    "Generator",
    channels="$@source.input_channels",
    widths="$@preset_def::generator_3d if @source.metadata.spatial_dims == 3 else @preset_def::generator",
    spatial_dims="$@source.metadata.spatial_dims",
)
_CLMS_SETTINGS = {
    "steps": "$@steps or @preset_def::clms_steps",
    "patch_size": "@preset_def::patch_size",
    "to_canonical": _GENERATOR,
    "to_target": _GENERATOR,
    "style": create_component("StyleAlignmentLoss", layers=10, alpha=0.01),
    "total_variation": create_component("SignAwareTotalVariation", spatial=1.0, channel=1.0),
    "consistency": create_component("ConsistencyLoss", dice=1.0),
    "weights": {
        "patch_reconstruction": 10.0,
        "patch_identity": 5.0,
        "style": 1.0,
        "reconstruction": 1.0,
        "total_variation": 1.0,
        "consistency": 1.0,
        "replay": 0.1,
    },
    "optimizer": {
        "_target_": "torch.optim.Adam",
        "_mode_": "callable",
        "lr": 1e-4,
        "betas": [0.5, 0.999],
        "weight_decay": 5e-5,
        "fused": True,
    },
    "geometry": create_component("RandomGeometry", flips="$@source.record['flips']", half_crop=0.0),
}
_JUDGE = create_component("Judge", margin=0.03, cost=0.003, patience=2, tolerance=4.0, windows=160)


def create_adapt_config(name: str, task: Task) -> Config:
    methods = {method: create_component(class_name, "steps", "batch_size") for method, class_name in METHODS.items()}
    methods["clms_plus"] |= _CLMS_PLUS_SETTINGS
    methods["clms"] |= {"epochs": task.adaptation_epochs, **_CLMS_SETTINGS}
    methods["supervised"] |= {"steps": "$@steps or @preset_def::supervised_steps", "epochs": task.adaptation_epochs}
    adaptation = create_component(
        "Adaptation",
        "source",
        "auxiliary",
        "corrections",
        "source_data",
        "source_site",
        "priors",
        "derive_tags",
        "label_map",
        "report",
        cohort=COHORT,
        method="@method_def",
        judged="@judge",
        judge="@judge_def",
        runner=RUNNER,
        settings="$@bundle_config.to_json('method_def', 'judge_def')",
    )
    items = {
        "task": name,
        "presets": _PRESETS,
        "preset_def": "%presets::full",
        "source": create_component("ModelFolder", path="@model"),
        "methods": methods,
        "method_def": "%methods::clms_plus",
        "judge_def": _JUDGE,
        "adaptation": adaptation | {"name": "@method"},
    }
    description = "Adapts a model to a site's unlabelled scans. Given neither model nor data, it runs the demo."
    return create_config("adapt", description, "adaptation", items)
