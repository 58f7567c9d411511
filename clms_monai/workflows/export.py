"""`clms export`: write one site's model for programs that do not have this package."""

import json
import shutil
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clms_monai.bundle.metadata import SiteMetadata
from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.bundle.scripts import import_scripts
from clms_monai.errors import InputError, NotApplicableError, create_unknown_name_error
from clms_monai.interop.export import ONNX_FILE, TORCHSCRIPT_FILE, ConversionError, convert_network
from clms_monai.interop.monai_bundle.export import create_bundle_files
from clms_monai.interop.nnunet.export import create_results_files
from clms_monai.io import atomic_path, write_json
from clms_monai.models.inferers import WINDOW_GROWTH_STEP
from clms_monai.redaction import get_logger
from clms_monai.runtime.hashing import compute_fingerprint
from clms_monai.workflows.output_guard import lock_output, validate_empty_directory, validate_output_directory

logger = get_logger(__name__)

DESCRIPTION_FILE = "export.json"
_PLAIN_WEIGHT_FORMATS = {"nnunet": create_results_files, "bundle": create_bundle_files}
_STAGING_DIRECTORY = ".staging"

# The content of each file by its relative path, and the content of `DESCRIPTION_FILE`.
type _Export = tuple[dict[str, bytes], dict[str, Any]]


def export(*, model: Path, output: Path, site: str | None = None, format: str | None = None) -> Path:
    """Export one site's state, and return `output`.

    Args:
        model: a model directory.
        output: the directory to write. It must be empty, or hold the same export.
        site: the site whose state is exported. The default is the newest.
        format: `nnunet` for a results directory, `bundle` for a MONAI bundle, or None for TorchScript and ONNX.
    """
    if format is not None and format not in _PLAIN_WEIGHT_FORMATS:
        raise create_unknown_name_error("format", format, list(_PLAIN_WEIGHT_FORMATS))
    source = ModelFolder(model)
    state = source.get_fixed_state(site)
    job = compute_fingerprint([source.digest, state.name])
    validate_output_directory(output, may_be_model=True)
    if _is_finished(output, job, format):
        logger.info("%s already holds this export.", output)
        return output
    validate_empty_directory(output)
    try:
        if format is None:
            files, description = _convert_state(source, state)
        else:
            files, description = _create_plain_weight_files(source, state, format)
    except ConversionError as error:
        raise NotApplicableError(
            f"{source.path}: the state of {state.name} cannot be exported, so nothing was written. {error}"
        ) from error
    _write_files(output, files, {"job": job, **description})
    logger.info("Exported the state of %s to %s.", state.name, output)
    return output


def _is_finished(output: Path, job: str, format: str | None) -> bool:
    with suppress(OSError, ValueError, AttributeError, TypeError):
        description = json.loads((output / DESCRIPTION_FILE).read_bytes())
        names = description.get("files", [TORCHSCRIPT_FILE, ONNX_FILE])
        is_same_export = description.get("job") == job and description.get("format") == format
        return is_same_export and all((output / name).is_file() for name in names)
    return False


def _write_files(output: Path, files: dict[str, bytes], description: dict[str, Any]) -> None:
    """Write everything to a hidden directory first, so that an interrupted run leaves `output` empty."""
    staging_directory = output / _STAGING_DIRECTORY
    with lock_output(output, output / ".lock"):
        validate_empty_directory(output)  # another run may have written to it meanwhile
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            for name, content in files.items():
                with atomic_path(staging_directory / name) as temporary_path:
                    temporary_path.write_bytes(content)
            write_json(staging_directory / DESCRIPTION_FILE, description)
            for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == DESCRIPTION_FILE):
                path.rename(output / path.name)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _create_plain_weight_files(model: ModelFolder, state: SiteMetadata, format: str) -> _Export:
    files = _PLAIN_WEIGHT_FORMATS[format](model, model.load_model(state).network)
    if state.translator:
        raise ConversionError(
            f"It has a translator, which format={format} cannot hold. Adapt this model to {state.name} again: "
            "adaptation now distils the translator into the network."
        )
    if any(state.offsets):
        raise ConversionError(f"It has logit offsets, which format={format} cannot hold. Leave out format.")
    description = {
        "format": format,
        "site": state.name,
        "method": state.method,
        "outcome": state.outcome,
        "classes": model.classes,
        "class_values": model.metadata.class_values,
        "files": list(files),
    }
    return files, description


def _convert_state(model: ModelFolder, state: SiteMetadata) -> _Export:
    """Convert the state to TorchScript and ONNX."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("Exporting needs ONNX and ONNX Runtime: pip install 'clms-monai[export]'.")
    image_format = model.read_json("configs/metadata.json")["network_data_format"]["inputs"]["image"]
    channels = image_format["num_channels"]
    size = image_format["spatial_shape"]
    if not all(isinstance(length, int) for length in size):
        raise InputError(f"{model.path / 'configs/metadata.json'}: spatial_shape must be integers, not {size}.")
    # `predict` passes slightly larger slices to the network whole, so the export should accept them too.
    has_growing_window = str(model.inference["inferer"].get("_target_")).endswith("SliceWindowInferer")
    size_step = WINDOW_GROWTH_STEP if has_growing_window and len(size) == 2 else None
    with import_scripts(model.path):
        network = model.load_model(state).requires_grad_(False)
        converted = convert_network(network, channels, size, size_step=size_step)
    logger.info(
        "The files' logits are within %.0e of the model's. %s describes their input.",
        converted.max_difference,
        DESCRIPTION_FILE,
    )
    is_sigmoid = converted.output_channels == 1
    definitions = model.definitions
    del definitions["network_def"]
    description = {
        "site": state.name,
        "classes": model.classes,
        "class_values": model.metadata.class_values,
        "input": {
            "name": "image",
            "dtype": "float32",
            "shape": ["batch", channels, *size],
            "may_grow_by": converted.size_step,
        },
        "output": {
            "name": "logits",
            "activation": "sigmoid" if is_sigmoid else "softmax",
            "channels": model.classes if is_sigmoid else ["background", *model.classes],
        },
        "largest_difference": converted.max_difference,
        **definitions,
        "batch_size": model.inference["batch_size"],  # the inferer refers to it
    }
    return converted.files, description
