"""The templates of metadata.json and of the bundle's README."""

import clms_monai
from bundles.template.tasks import Config, Task

_CHANGELOG = {
    "0.4.0": "3D networks, and model format 4.",
    "0.3.0": "Several processes.",
    "0.2.0": "Comparison methods.",
    "0.1.0": "First release.",
}
_SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
_CLMS_REFERENCE = "Li, Zhang, Zhou, Yang, Xie, He. Medical Image Analysis, 2024. doi:10.1016/j.media.2024.103404"
_BATESON_REFERENCE = "Bateson, Kervadec, Dolz, Lombaert, Ben Ayed. Medical Image Analysis, 2022. arXiv:2108.03152"
_VOLUME_NOTE = "\n\nWith `--spatial_dims 3`, either preset trains a 3D U-Net whose geometry follows from the scans."
_README = """# {task.title}

Trains a segmenter, and adapts it to other sites without their labels or the source's scans. It needs the
`clms-monai` package. No trained weights ship. This is research software, not a medical device.

| Preset | Network |
|---|---|
{preset_rows}

{task.notes}{volume_note}

```sh
run="python -m monai.bundle run --config_file bundles/clms_{name}/configs"
$run/train.json     --data source.csv --output source_model --preset compact
$run/adapt.json     --model source_model --data target.csv --output adapted_model
$run/inference.json --model adapted_model --data target.csv --output masks
$run/evaluate.json  --predictions masks --data labelled.csv --output scores
```

The keys are those of `clms train`, `adapt`, `predict` and `evaluate`. The package's `docs/bundles.md` explains the
configs, and `data_manifests/` says where to get public data.

Method: {method_reference}
"""


def create_readme(name: str, task: Task) -> str:
    rows = [f"| `{preset_name}` | {preset.description} |" for preset_name, preset in task.presets.items()]
    volume_note = _VOLUME_NOTE if task.is_volumetric else ""
    text = _README.format(
        name=name, task=task, preset_rows="\n".join(rows), volume_note=volume_note, method_reference=_CLMS_REFERENCE
    )
    if task.size_priors is not None:
        text += f"\nTask, network and size priors: {_BATESON_REFERENCE}\n"
    return text


def create_metadata(name: str, task: Task) -> Config:
    versions = list(_CHANGELOG)
    changelog = {version: _CHANGELOG[version] for version in versions[: versions.index(task.first_version)]}
    changelog[task.first_version] = "First release."
    references = [_CLMS_REFERENCE]
    if task.size_priors is not None:
        references.append(_BATESON_REFERENCE)
    output_channels = task.classes if len(task.classes) == 1 else ["background", *task.classes]
    image = {"type": "magnitude" if task.is_volumetric else "image", "format": "magnitude", "modality": task.modality}
    prediction = {"type": "image", "format": "segmentation"}
    return {
        "schema": _SCHEMA,
        "version": clms_monai.__version__,
        "changelog": changelog,
        "monai_version": "1.6.2",
        "pytorch_version": "2.15.0",
        "numpy_version": "2.6.0",
        "required_packages_version": {"clms-monai": clms_monai.__version__, "fire": "0.7.1"},
        "name": f"CLMS {name}",
        "task": f"Segmentation of {task.subject}, with source-free adaptation",
        "description": f"Trains a segmenter for {task.subject}, "
        "and adapts it to other sites without their labels or the source's scans.",
        "authors": "The clms-monai contributors",
        "copyright": "Copyright (c) the clms-monai contributors",
        "intended_use": "Research. Not a medical device.",
        "references": references,
        "network_data_format": {
            "inputs": {"image": image | _describe_tensor(task, task.input_channels, [-1, 1])},
            "outputs": {"pred": prediction | _describe_tensor(task, output_channels, [])},
        },
    }


def _describe_tensor(task: Task, channel_names: list[str], value_range: list[int]) -> Config:
    size = task.presets["full"].size
    return {
        "num_channels": len(channel_names),
        "spatial_shape": [size, size],
        "dtype": "float32",
        "value_range": value_range,
        "is_patch_data": True,
        "channel_def": {str(index): name for index, name in enumerate(channel_names)},
    }
