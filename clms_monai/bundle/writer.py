"""Writing a model directory."""

import json
import re
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import clms_monai
from clms_monai.bundle.metadata import FORMAT_VERSION, NEWEST_WEIGHTS, SiteState, parse_metadata
from clms_monai.bundle.model_folder import RECORD_PATH, UNFINISHED_MARKER, ModelFolder
from clms_monai.bundle.tasks import read_bundle_config
from clms_monai.errors import DivergedError
from clms_monai.io import atomic_path, write_json
from clms_monai.io.tensors import copy_weights, save_tensors
from clms_monai.io.writing import TEMPORARY_PREFIX
from clms_monai.models.model import SegmentationModel
from clms_monai.runtime.distributed import barrier, is_main_process

_COPIED_FILES = ("LICENSE", "configs/logging.conf", "configs/adapt.json", "configs/evaluate.json")

_CLASSIFIER_NOTE = " It holds a Plus-disease classifier that is not for diagnosis."
_README = """# {task} model

Segments: {classes}.{classifier} Preset `{preset}`, recipe `{recipe}`. This is research software, not a medical device.

| Site | Method | Cases | Outcome |
|---|---|---|---|
{rows}

With `clms-monai` installed, from inside this directory:

```sh
python -m monai.bundle run --config_file configs/inference.json --data ../scans --output ../masks
```

`clms predict --model` and `clms adapt --model` take the directory too. It holds no image, case name or path.
A bundle's configs are code: run only directories that you trust.
"""


def save_model(
    output: Path,
    *,
    record: dict[str, Any],
    configs: dict[str, dict[str, Any]],
    weights: dict[str, dict[str, Tensor] | Path],
    copy_from: Path,
) -> None:
    """Write a model directory. `ModelFolder` refuses it until every file is complete.

    Args:
        output: the directory to write.
        record: the content of `model.json`, without its format version.
        configs: the content of other files in `configs/`, by file name.
        weights: state dicts to save and files to copy, by their paths in `output`.
        copy_from: the bundle whose licence, scripts and other configs are copied.
    """
    record = {**record, "format_version": FORMAT_VERSION}
    parse_metadata(record, output / RECORD_PATH)
    for tensors in weights.values():
        if isinstance(tensors, dict) and not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise DivergedError("Some weights are not finite, so no model was saved. Lower the learning rate.")
    barrier()  # other processes may still be reading `output`
    if not is_main_process():
        return
    with atomic_path(output / UNFINISHED_MARKER) as temporary_path:
        temporary_path.write_text(record["job"])
    for temporary_path in output.rglob(f"{TEMPORARY_PREFIX}*"):
        temporary_path.unlink()
    copies = {name: copy_from / name for name in _COPIED_FILES if (copy_from / name).is_file()}
    copies |= {path.relative_to(copy_from).as_posix(): path for path in copy_from.glob("scripts/**/*.py")}
    for name, content in {**copies, **weights}.items():
        if isinstance(content, Path):
            with atomic_path(output / name) as temporary_path:
                shutil.copyfile(content, temporary_path)
        else:
            save_tensors(content, output / name)
    for name, config in configs.items():
        _write_ascii_json(output / "configs" / name, config)
    with atomic_path(output / "docs/README.md") as temporary_path:
        temporary_path.write_text(_format_readme(record), encoding="utf-8")
    _write_ascii_json(output / RECORD_PATH, record)
    (output / UNFINISHED_MARKER).unlink()


def save_updated_model(model: ModelFolder, output: Path, weights: dict[str, Any], **changes: Any) -> None:
    """Write `model` again, with further or other `weights`, and `changes` to its record."""
    save_model(
        output,
        record={**model.record, **changes},
        configs={"inference.json": model.inference, "metadata.json": model.read_json("configs/metadata.json")},
        weights={**model.weight_files, **weights},
        copy_from=model.path,
    )


def save_adapted_model(
    source: ModelFolder,
    output: Path,
    site: dict[str, Any],
    state: SiteState,
    adapted_model: SegmentationModel | None,
    *,
    job: str,
) -> None:
    """Write `source` again with one more site.

    Args:
        site: the result of `create_site_entry`.
        state: the state that the adaptation started from. The site gets it if `adapted_model` is None.
        adapted_model: its network becomes the newest weights, unless it is one member of the directory's ensemble.
    """
    earlier_sites = [earlier_site.model_dump() for earlier_site in source.metadata.sites]
    weights: dict[str, Any] = {}
    if adapted_model is None:
        site = site | state.model_dump(include=set(SiteState.model_fields))
    elif source.is_ensemble:
        # `NEWEST_WEIGHTS` must fit `network_def`, because MONAI's own tools load it into that.
        site = {**site, "weights": f"models/member_{len(earlier_sites) + 1}.pt", "is_single_member": True}
        weights[site["weights"]] = copy_weights(adapted_model.network)
    else:
        previous_weights = f"models/site_{len(earlier_sites)}.pt"
        for earlier_site in earlier_sites:
            if earlier_site["weights"] == NEWEST_WEIGHTS:
                earlier_site["weights"] = previous_weights
        weights[previous_weights] = source.get_weights_path(NEWEST_WEIGHTS)
        weights[NEWEST_WEIGHTS] = copy_weights(adapted_model.network)
    if adapted_model is not None:
        site = {**site, "offsets": state.offsets}  # the network was trained with them applied
        if adapted_model.translator is not None:
            site["translator"] = _create_translator_config(adapted_model.translator)
            site["translator_weights"] = f"models/translator_{len(earlier_sites) + 1}.pt"
            weights[site["translator_weights"]] = copy_weights(adapted_model.translator)
    save_updated_model(source, output, weights, job=job, sites=[*earlier_sites, site])


def _create_translator_config(translator: Any) -> dict[str, Any]:
    """Return the config that builds `translator` again, from the constructor's `arguments()` that it reports."""
    translator_class = type(translator)
    module_name = translator_class.__module__
    if module_name.startswith("clms_monai."):
        module_name = "clms_monai"
    arguments = {
        name: _create_translator_config(value) if isinstance(value, nn.Module) else value
        for name, value in translator.arguments().items()
    }
    return {"_target_": f"{module_name}.{translator_class.__name__}", **arguments}


def create_model_metadata(
    bundle_root: Path, class_names: list[str], *, input_shape: Sequence[int], out_channels: int
) -> dict[str, Any]:
    """Return the `metadata.json` of `bundle_root`, for a network with `input_shape` (channels, *spatial)."""
    metadata = read_bundle_config(bundle_root, "metadata.json")
    metadata["monai_version"] = version("monai")
    metadata["pytorch_version"] = version("torch")
    metadata["numpy_version"] = version("numpy")
    in_channels, *spatial_shape = input_shape
    image_format = metadata["network_data_format"]["inputs"]["image"]
    image_format["spatial_shape"] = spatial_shape
    if in_channels != image_format["num_channels"]:
        image_format |= describe_numbered_channels(in_channels)
    output_names = class_names if out_channels == len(class_names) else ["background", *class_names]
    pred_format = metadata["network_data_format"]["outputs"]["pred"]
    pred_format |= {"spatial_shape": spatial_shape, **_describe_channels(output_names)}
    return metadata


def describe_numbered_channels(channel_count: int) -> dict[str, Any]:
    """Return the entries of `metadata.json` for input channels that have no names."""
    return _describe_channels([f"image_{number}" for number in range(1, channel_count + 1)])


def _describe_channels(names: Sequence[str]) -> dict[str, Any]:
    return {"num_channels": len(names), "channel_def": {str(index): name for index, name in enumerate(names)}}


def create_site_entry(names: list[str], **fields: Any) -> dict[str, Any]:
    """Return the record's entry for the sites `names`. Unless `fields` differ, it uses only the newest weights."""
    versions = {"clms_monai": clms_monai.__version__, **{name: version(name) for name in ("monai", "torch", "numpy")}}
    return {"name": "+".join(names), "members": names, **SiteState().model_dump(), **fields, "versions": versions}


def _write_ascii_json(path: Path, content: dict[str, Any]) -> None:
    """Escape characters outside ASCII, because MONAI reads configs in the locale's encoding."""
    with atomic_path(path) as temporary_path:
        write_json(temporary_path, content)
        temporary_path.write_text(json.dumps(json.loads(temporary_path.read_bytes()), indent=2) + "\n", "ascii")


def _escape_markdown(value: object) -> str:
    return re.sub(r"[\\`*\[\]<>|]", r"\\\g<0>", " ".join(str(value).split()))


def _format_readme(record: dict[str, Any]) -> str:
    rows = []
    for site in record["sites"]:
        cells = [_escape_markdown(site[key]) for key in ("name", "method", "cases", "outcome")]
        rows.append(f"| {' | '.join(cells)} |")
    fields = {key: _escape_markdown(record[key]) for key in ("task", "preset", "recipe")}
    fields["classes"] = _escape_markdown(", ".join(record["classes"]))
    fields["classifier"] = _CLASSIFIER_NOTE if record.get("classifier") else ""
    return _README.format(**fields, rows="\n".join(rows))
