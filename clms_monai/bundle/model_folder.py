"""Reading a model directory: a MONAI bundle that also stores a state for each site."""

import copy
import hashlib
import json
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from clms_monai.bundle.config_items import DEFINITION_IDS, IMPORTED_ITEMS_ID, Components, build_components, build_item
from clms_monai.bundle.metadata import (
    FORMAT_VERSION,
    NEWEST_WEIGHTS,
    ModelMetadata,
    SiteMetadata,
    SiteState,
    parse_metadata,
)
from clms_monai.bundle.migrations import migrate_inference_config, migrate_record
from clms_monai.bundle.scripts import import_scripts
from clms_monai.error_messages import format_cause
from clms_monai.errors import InputError, NotApplicableError, create_unknown_name_error
from clms_monai.io.json_files import read_json_object
from clms_monai.io.tensors import load_tensors
from clms_monai.models.ensemble import get_first_member
from clms_monai.models.model import SegmentationModel
from clms_monai.networks.introspection import find_convolutions
from clms_monai.runtime.seeding import seeded_rng

RECORD_PATH = "configs/model.json"
INFERENCE_CONFIG_PATH = "configs/inference.json"
UNFINISHED_MARKER = ".unfinished"
_COPY_ADVICE = "Copy the model directory again."


def _drop_background_channel(network: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
    return logits[:, 1:]


def _add_offsets(offsets: list[float], network: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
    """Add one value to the logit of each foreground class, which are the last channels."""
    channel_offsets = F.pad(logits.new_tensor(offsets), (logits.shape[1] - len(offsets), 0))
    return logits + channel_offsets.view(-1, *[1] * (logits.ndim - 2))


class ModelFolder:
    """A model directory of any released format, opened for reading.

    Attributes:
        metadata: `configs/model.json` in the current format: the task, classes and sites.
        record: `metadata` as a dictionary.
        inference: `configs/inference.json` in the current format.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if (self.path / UNFINISHED_MARKER).exists():
            raise InputError(f"{path}: this model directory is incomplete. Run the command that wrote it again.")
        if not self.is_model_directory(self.path):
            cause = f"it has no {RECORD_PATH}" if self.path.exists() else "it does not exist"
            raise InputError(f"{path}: is not a model directory; {cause}. `clms train` and `clms import` write them.")
        self._stored_record = self.read_json(RECORD_PATH)
        version: Any = self._stored_record.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{path}: has format version {version}, and this release reads up to version {FORMAT_VERSION}. "
                "Upgrade clms-monai."
            )
        stored_inference = self.read_json(INFERENCE_CONFIG_PATH)
        if missing_ids := [item_id for item_id in (*DEFINITION_IDS, "batch_size") if item_id not in stored_inference]:
            raise InputError(f"{self.path / INFERENCE_CONFIG_PATH}: lacks {', '.join(missing_ids)}.")
        self.inference = migrate_inference_config(stored_inference, version)
        if version < FORMAT_VERSION:
            image_format = self.read_json("configs/metadata.json")["network_data_format"]["inputs"]["image"]
            with import_scripts(self.path):
                record = migrate_record(self._stored_record, self.inference, image_format["num_channels"])
        else:
            record = self._stored_record
        self.metadata: ModelMetadata = parse_metadata(record, self.path / RECORD_PATH)
        self.record: dict[str, Any] = self.metadata.model_dump()

    @staticmethod
    def is_model_directory(path: Path) -> bool:
        """Return whether `path` is a model directory."""
        return (path / RECORD_PATH).is_file()

    @property
    def classes(self) -> list[str]:
        """The names of the foreground classes."""
        return self.record["classes"]

    @property
    def sites(self) -> list[dict[str, Any]]:
        """The sites' entries, oldest first. The first is the source."""
        return self.record["sites"]

    @property
    def input_channels(self) -> int:
        """The number of channels that the network takes: three where greyscale images are repeated."""
        if self.metadata.intensity_range != "unit":
            return self.metadata.in_channels
        return find_convolutions(self.network())[0].get_parameter("weight").shape[1]

    @property
    def is_ensemble(self) -> bool:
        """Whether `network_def` is an `Ensemble`."""
        network_def = self.inference["network_def"]
        return isinstance(network_def, dict) and network_def.get("_target_") == "clms_monai.Ensemble"

    @property
    def definitions(self) -> dict[str, Any]:
        """A copy of the items of `inference` that belong to the model."""
        item_ids = [item_id for item_id in (IMPORTED_ITEMS_ID, *DEFINITION_IDS) if item_id in self.inference]
        return {item_id: copy.deepcopy(self.inference[item_id]) for item_id in item_ids}

    def get_definitions_for(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the items that replace those of `config`: all for an inference config, and none for others."""
        return self.definitions if "inferer" in config else {}

    @cached_property
    def digest(self) -> str:
        """A hash of the model's content, which does not depend on its path."""
        digest = hashlib.sha256(json.dumps([self._stored_record, self.definitions]).encode())
        for path in sorted((self.path / "models").glob("*.pt")):
            digest.update(path.read_bytes())
        return digest.hexdigest()

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the stored content of the JSON file `name`, relative to the directory."""
        try:
            return read_json_object(self.path / name)
        except OSError as error:
            raise InputError(f"{self.path / name}: cannot be read ({error.strerror}). {_COPY_ADVICE}") from error
        except InputError as error:
            raise InputError(f"{error} {_COPY_ADVICE}") from error

    def get_weights_path(self, name: str) -> Path:
        """Return the path of a weights file that the record names."""
        if Path(name).parts != ("models", Path(name).name):
            raise InputError(f"{self.path / RECORD_PATH}: names {name}, which is not in the directory's models/.")
        return self.path / name

    def find_state(self, site_name: str | None) -> SiteMetadata | None:
        """Return the newest state that was made for `site_name`, alone or with other sites."""
        for state in reversed(self.metadata.sites):
            if (site_name or "").casefold() in (name.casefold() for name in (state.name, *state.members)):
                return state
        return None

    def get_fixed_state(self, site_name: str | None) -> SiteMetadata:
        """Return the state for `site_name`, by default the newest. Raises unless it has fixed weights."""
        state = self.metadata.sites[-1] if site_name is None else self.find_state(site_name)
        if state is None:
            raise create_unknown_name_error("site", site_name, [site.name for site in self.metadata.sites])
        if state.per_scan:
            raise NotApplicableError(
                f"{self.path}: the state of {state.name} has no fixed weights, because its method, {state.method}, "
                "trains on each scan that `predict` segments. Adapt by another method."
            )
        return state

    def build_components(self, *, batch_size: int | None = None) -> Components:
        """Build the model's preprocessing, inferer and post-processing, with its own `scripts` package."""
        with import_scripts(self.path):
            return build_components(self.inference, batch_size=batch_size)

    def network(self, weights: str = NEWEST_WEIGHTS, like: nn.Module | None = None) -> nn.Module:
        """Return the model's network, or a copy of `like`, with the weights file `weights` loaded."""
        network = self._build_module(self.inference["network_def"]) if like is None else copy.deepcopy(like)
        self._load_weights(network, weights)
        if self.metadata.has_background_channel:
            # A hook, unlike a wrapper, keeps the keys of the state dict.
            network.register_forward_hook(_drop_background_channel)
        return network

    def load_model(
        self, state: SiteState, components: Components | None = None, network: nn.Module | None = None
    ) -> SegmentationModel:
        """Return the model of `state`, on the CPU. `components` and `network` replace the directory's own."""
        if state.is_single_member:
            ensemble = self._build_module(self.inference["network_def"]) if network is None else network
            network = get_first_member(ensemble)
        network = self.network(state.weights, network)
        if state.offsets:
            network.register_forward_hook(partial(_add_offsets, state.offsets))
        translator = None
        if state.translator and state.translator_weights:
            translator = self._load_weights(self._build_module(state.translator), state.translator_weights)
        components = components or self.build_components()
        spec = self.metadata.to_spec(self.inference["size"])
        return SegmentationModel(network, spec, translator=translator, **components._asdict()).eval()

    def load_auxiliary_module(self, name: str) -> nn.Module | None:
        """Return the module that the metadata has as `parts` or `classifier`, or None if there is none."""
        entry = getattr(self.metadata, name)
        return None if entry is None else self._load_weights(self._build_module(entry.module), entry.weights)

    @property
    def weight_files(self) -> dict[str, Path]:
        """The paths of all weights files, by their names in the metadata."""
        names = [name for site in self.metadata.sites for name in (site.weights, site.translator_weights)]
        names += [entry.weights for entry in (self.metadata.parts, self.metadata.classifier) if entry]
        return {name: self.get_weights_path(name) for name in names if name}

    def _build_module(self, config: Any) -> nn.Module:
        """Build `config`, which may refer to the items of `inference`, without advancing the caller's RNG."""
        with import_scripts(self.path), seeded_rng(0):
            return build_item({**self.inference, "module": config}, "module")

    def _load_weights(self, module: nn.Module, name: str) -> nn.Module:
        weights = load_tensors(self.get_weights_path(name), _COPY_ADVICE)
        try:
            module.load_state_dict(weights)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"{self.get_weights_path(name)}: does not fit the network in the model's config. {format_cause(error)}"
            ) from error
        return module.eval()
