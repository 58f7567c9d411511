"""An inference config, of stock MONAI components only, that does what the adapters in `components` do."""

import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.transforms import Invertd, LoadImaged, NormalizeIntensityd

from clms_monai.bundle.config_items import IMPORTED_ITEMS_ID
from clms_monai.errors import InputError
from clms_monai.interop.export import ConversionError
from clms_monai.interop.monai_bundle.components import ImportedPostprocessing
from clms_monai.interop.monai_bundle.steps import (
    CLEANUP_STEPS,
    RESAMPLING_STEPS,
    run_step,
    use_nearest_interpolation,
)

_RUN_IDS = ("dataset_dir", "output_dir", "files", "datalist", "dataset", "network", "saver", "segment", "run")
_RUN_IMPORTS = ("$import pathlib", "$import monai", "$import torch")
_REFERENCE = re.compile(rf"@{IMPORTED_ITEMS_ID}::(\w+)")
_VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
_NORMALIZER_ARGUMENTS = ("subtrahend", "divisor", "nonzero", "channel_wise", "dtype")
_PROBE_SIZE = 8
_PROBE_LOGIT = 20.0


class StockConfig:
    """Builds the config from an imported bundle's stored items.

    Args:
        definitions: the items of the model directory's `inference.json`.

    Attributes:
        items: the content of the new `inference.json`.
        has_file_per_channel: whether a scan's channels are read from separate files.

    Raises:
        ConversionError: if a step must change, and the config creates it inside an expression.
    """

    def __init__(self, definitions: Mapping[str, Any], class_count: int) -> None:
        self._class_count = class_count
        # Built steps are matched with their configs by id: one parser is built, and the other is edited.
        self._built = ConfigParser(copy.deepcopy(dict(definitions)))
        self._edited = ConfigParser({IMPORTED_ITEMS_ID: copy.deepcopy(definitions[IMPORTED_ITEMS_ID])})
        self._postprocessing: ImportedPostprocessing = self._built.get_parsed_content("postprocessing")
        self._preprocessing = self._postprocessing.preprocessing
        reads_several_files = self._preprocessing.takes_file_list or bool(self._preprocessing.input_keys)
        self.has_file_per_channel = self._preprocessing.channels > 1 and reads_several_files

        self._edit_preprocessing()
        final_step = self._edit_postprocessing()
        items = _move_to_top_level(self._edited[IMPORTED_ITEMS_ID])
        transforms = [*self._list_first_steps(), items["postprocessing"], *self._list_inversion(), final_step]
        if any(reference in json.dumps(items) for reference in ("@postprocessing::", "@postprocessing#")):
            raise ConversionError("Its config refers to single steps of its postprocessing.")
        self.items = {
            **items,
            "imports": list(dict.fromkeys([*items["imports"], *_RUN_IMPORTS])),
            "postprocessing": {"_target_": "Compose", "transforms": _flatten_compose(transforms)},
            **self._create_run_items(),
        }

    def _find_config(self, step: Any) -> dict[str, Any]:
        """Return the editable config from which `step` was built."""
        for item_id, content in self._built.ref_resolver.resolved_content.items():
            if content is step and item_id.startswith(IMPORTED_ITEMS_ID) and isinstance(self._edited[item_id], dict):
                return self._edited[item_id]
        raise ConversionError(f"Its {type(step).__name__} must be changed, but is created inside an expression.")

    def _edit_preprocessing(self) -> None:
        for step in self._preprocessing.steps:
            if isinstance(step, LoadImaged) and self._preprocessing.reader_options:
                self._find_config(step).update(self._preprocessing.reader_options)
            elif isinstance(step, NormalizeIntensityd):
                self._wrap_normalizer(self._find_config(step))

    def _wrap_normalizer(self, config: dict[str, Any]) -> None:
        """Hide a `NormalizeIntensityd` from `Invertd`, which in MONAI 1.6.2 converts predictions to intensities."""
        items = self._edited[IMPORTED_ITEMS_ID]
        item_id = f"intensity_normalizer_{len(items)}"
        items[item_id] = {"_target_": "NormalizeIntensity"}
        items[item_id] |= {name: config.pop(name) for name in _NORMALIZER_ARGUMENTS if name in config}
        normalized = f"@{item_id}(torch.as_tensor(image).as_subclass(torch.Tensor)).as_subclass(torch.Tensor)"
        function = f"$lambda image: monai.utils.convert_to_dst_type({normalized}, image, dtype=torch.float32)[0]"
        config.update(_target_="Lambdad", func=function)

    def _edit_postprocessing(self) -> dict[str, Any]:
        """Edit the steps, which run on constant logits to show what each is given. Return a step that ends in masks."""
        postprocessing = self._postprocessing
        data = self._create_probe_data()
        for step in postprocessing.steps:
            pred = torch.as_tensor(data[postprocessing.key])
            if self._preprocessing.is_skipped_inversion(step):
                self._find_config(step)["_disabled_"] = True
            elif isinstance(step, RESAMPLING_STEPS):
                if len(pred) == 1 and pred.max() > 1 and pred.min() >= 0 and (pred == pred.round()).all():
                    self._use_nearest_interpolation(step)
            elif not isinstance(step, CLEANUP_STEPS):
                with suppress(InputError):  # the step needs a real scan, for example to crop it
                    data = run_step(step, data)
        pred = torch.as_tensor(data[postprocessing.key])
        final_step = {"_target_": "AsDiscreted", "keys": postprocessing.key}
        if not postprocessing.sigmoid and len(pred) > 1:
            return final_step | {"argmax": True}
        if not postprocessing.sigmoid or len(pred) < self._class_count:
            return final_step | {"rounding": "torchrounding"}
        return final_step | {"threshold": 0 if pred.min() < 0 else 0.5}

    def _create_probe_data(self) -> dict[str, Any]:
        """Return an image, and logits in which each class and the background fill one row."""
        postprocessing = self._postprocessing
        shape = [self._class_count + 1, _PROBE_SIZE, _PROBE_SIZE][: 3 if self._preprocessing.volumes else 2]
        rows = (2 * torch.eye(self._class_count + 1) - 1) * _PROBE_LOGIT
        logits = rows.view(*rows.shape, *[1] * (len(shape) - 1)).expand(-1, *shape).clone()
        if postprocessing.sigmoid:
            logits = postprocessing.prepend_background(logits[1:])
        image = torch.ones(self._preprocessing.channels, *shape)
        return {self._preprocessing.key: MetaTensor(image), postprocessing.key: MetaTensor(logits)}

    def _use_nearest_interpolation(self, step: Any) -> None:
        variant = use_nearest_interpolation(step)
        # MONAI's transforms store these arguments under their own names, with one value for each key.
        changes = {name: value[0] for name, value in vars(variant).items() if value is not vars(step)[name]}
        if any(vars(variant)[name] != vars(step)[name] for name in changes):
            self._find_config(step).update(changes)

    def _list_first_steps(self) -> list[dict[str, Any]]:
        if not self._postprocessing.has_background_channel:
            return []
        # Adaptation does not train the background channel, so it is derived from the others.
        function = "$lambda logits: torch.cat([-logits[1:].amax(0, keepdim=True), logits[1:]])"
        return [{"_target_": "Lambdad", "keys": self._postprocessing.key, "func": function}]

    def _list_inversion(self) -> list[dict[str, Any]]:
        steps = self._postprocessing.steps
        if any(isinstance(step, Invertd) and not self._preprocessing.is_skipped_inversion(step) for step in steps):
            return []
        inversion = {
            "_target_": "Invertd",
            "keys": self._postprocessing.key,
            "transform": "@preprocessing",
            "orig_keys": self._preprocessing.geometry_key,
            "nearest_interp": True,
        }
        return [inversion]

    def _create_run_items(self) -> dict[str, Any]:
        """Return the items that load the weights, read a directory and save masks. They do not need Ignite."""
        volumes = self._preprocessing.volumes
        suffixes = _VOLUME_SUFFIXES if volumes else _IMAGE_SUFFIXES
        pred_key = self._postprocessing.key
        weights = "torch.load(pathlib.Path(@bundle_root, 'models/model.pt'), map_location='cpu', weights_only=True)"
        image = f"case[{self._preprocessing.key!r}]"
        logits = f"@segment(monai.utils.convert_to_tensor({image}, track_meta=True)[None].float().to(@device))[0].cpu()"
        return {
            "bundle_root": ".",
            "dataset_dir": "$@bundle_root + '/scans'",
            "output_dir": "$@bundle_root + '/eval'",
            "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
            "files": (
                "$sorted(str(path) for path in pathlib.Path(@dataset_dir).iterdir() "
                f"if path.name.lower().endswith({suffixes}) and not path.name.startswith('.'))"
            ),
            "datalist": self._create_datalist(),
            "dataset": {"_target_": "Dataset", "data": "@datalist", "transform": "@preprocessing"},
            "network": "$@network_def.to(@device).eval().requires_grad_(False)",
            "segment": self._create_segment_function(),
            "saver": {
                "_target_": "SaveImaged",
                "keys": pred_key,
                "output_dir": "@output_dir",
                "output_postfix": "seg",
                "output_ext": ".nii.gz" if volumes else ".png",
                "output_dtype": "uint8",
                "separate_folder": False,
                "resample": False,
            },
            "run": [
                f"$@network.load_state_dict({weights})",
                # Only the length of each result is kept, so that memory does not grow with the scans.
                f"$[len(@saver(@postprocessing({{**case, {pred_key!r}: {logits}}}))) "
                "for case in (@dataset[index] for index in range(len(@dataset)))]",
            ],
        }

    def _create_datalist(self) -> str:
        preprocessing = self._preprocessing
        if not self.has_file_per_channel:
            return f"$[{{{preprocessing.key!r}: path}} for path in @files]"
        # A missing file is an error in `LoadImaged`, and never shifts another case's file into its channel.
        case_paths = (
            f"[('_%04d.' % channel).join(path.rsplit('_0000.', 1)) for channel in range({preprocessing.channels})]"
        )
        if preprocessing.input_keys:
            case = f"dict(zip({list(preprocessing.input_keys)}, {case_paths}))"
        else:
            case = f"{{{preprocessing.key!r}: {case_paths}}}"
        return f"$[{case} for path in @files if '_0000.' in pathlib.Path(path).name]"

    def _create_segment_function(self) -> str:
        """Return a function from a batch to its logits, which pads the batch if the network cannot take every size."""
        divisors = self._preprocessing.size_divisors
        if all(divisor == 1 for divisor in divisors):
            return "$lambda batch: @inferer(batch, @network)"
        axes = list(enumerate(divisors, start=2))
        padding = ", ".join(f"0, -batch.shape[{axis}] % {divisor}" for axis, divisor in reversed(axes))
        crop = ", ".join(f":batch.shape[{axis}]" for axis, _ in axes)
        padded = f"torch.nn.functional.pad(batch, [{padding}], value=float(batch.min()))"
        return f"$lambda batch: @inferer({padded}, @network)[:, :, {crop}]"


def _move_to_top_level(items: dict[str, Any]) -> dict[str, Any]:
    """Return `items` with references that are valid at the top level, and no id that the run items use."""
    new_ids = {item_id: f"original_{item_id}" if item_id in _RUN_IDS else item_id for item_id in items}
    text = json.dumps({new_ids[item_id]: item for item_id, item in items.items()})
    return json.loads(_REFERENCE.sub(lambda match: f"@{new_ids[match[1]]}", text))


def _flatten_compose(transforms: list[Any]) -> list[Any]:
    """Replace each plain `Compose` in `transforms` by its steps."""
    steps = []
    for item in transforms:
        is_plain = isinstance(item, dict) and item.keys() == {"_target_", "transforms"}
        if is_plain and item["_target_"].endswith("Compose") and isinstance(item["transforms"], list):
            steps += item["transforms"]
        else:
            steps.append(item)
    return steps
