"""Writing an imported bundle's network back as a bundle that needs only MONAI."""

import json
import re

from torch import nn

from clms_monai.bundle.metadata import NEWEST_WEIGHTS
from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.bundle.scripts import import_scripts
from clms_monai.interop.export import ConversionError, serialize_checkpoint
from clms_monai.interop.monai_bundle.stock_config import StockConfig
from clms_monai.io.tensors import copy_weights

_OWN_COMPONENT = re.compile(r"clms_monai\.(?:\w+\.)*(\w+)")
_ADAPTER_NAMES = {"ImportedPreprocessing", "ImportedInferer", "ImportedPostprocessing"}
_README = """# Segmentation model

This bundle needs only MONAI, and the packages of its image reader. From inside this directory:

```sh
python -m monai.bundle run --config_file configs/inference.json --dataset_dir ../scans --output_dir ../masks
```

{input_description} Each mask is named after its scan, with `_seg` appended.
`configs/metadata.json` names the classes. This is research software, not a medical device.
"""
_SINGLE_FILE_INPUT = "`dataset_dir` holds one file for each scan."
_SEVERAL_FILES_INPUT = "`dataset_dir` holds one file for each input channel: `CASE_0000`, `CASE_0001` and so on."


def create_bundle_files(model: ModelFolder, network: nn.Module) -> dict[str, bytes]:
    """Return the content of each file of a bundle with the weights of `network`, by its relative path.

    Raises:
        ConversionError: if stock MONAI components cannot give the masks of `model`.
    """
    _validate_stock_components(model)
    with import_scripts(model.path):
        config = StockConfig(model.definitions, len(model.classes))
    metadata = model.read_json("configs/metadata.json")
    metadata.get("required_packages_version", {}).pop("clms-monai", None)
    input_description = _SEVERAL_FILES_INPUT if config.has_file_per_channel else _SINGLE_FILE_INPUT
    files = {
        "configs/inference.json": json.dumps(config.items, indent=2).encode(),
        "configs/metadata.json": json.dumps(metadata, indent=2).encode(),
        "docs/README.md": _README.format(input_description=input_description).encode(),
        NEWEST_WEIGHTS: serialize_checkpoint(copy_weights(network)),
    }
    for path in [*model.path.glob("LICENSE"), *sorted(model.path.glob("scripts/**/*.py"))]:
        files[path.relative_to(model.path).as_posix()] = path.read_bytes()
    return files


def _validate_stock_components(model: ModelFolder) -> None:
    """Raise `ConversionError` if the model needs components of this package other than the adapters of a bundle."""
    names = sorted(set(_OWN_COMPONENT.findall(json.dumps(model.definitions))) - _ADAPTER_NAMES)
    if not names:
        return
    advice = (
        "Leave out format, for TorchScript and ONNX. The model directory itself is a bundle that runs wherever "
        "clms-monai is installed."
    )
    if "nnunet" in model.record:
        advice = "Use format=nnunet."
    raise ConversionError(f"Stock MONAI has no equivalent of {', '.join(names)}, so its masks would differ. {advice}")
