"""Choosing, for each scan, which of a model directory's site states segments it."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from clms_monai.bundle.config_items import Components, build_item
from clms_monai.bundle.metadata import SiteMetadata
from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.data.scan import Scan
from clms_monai.engine.adaptation import adapt_to_single_scan
from clms_monai.errors import create_unknown_name_error
from clms_monai.models.model import SegmentationModel
from clms_monai.models.routing import compute_descriptor, find_nearest_site, matches_signature
from clms_monai.runtime.devices import move_to_device

LATEST_STATE_NAME = "latest"


class Route(NamedTuple):
    """The `state` for a scan, and the `reason`: `option`, `site`, `only state` or `features`."""

    state: SiteMetadata
    reason: str


class SiteRouter:
    """Loads a model directory's states on `device` as they are needed.

    Args:
        components: replace the directory's own preprocessing, inferer and post-processing.
        network: replaces the directory's own network. Each state loads its weights into a copy.

    Attributes:
        states: by name. Of two with the same name, the newer counts.
    """

    def __init__(
        self,
        stored_model: ModelFolder,
        device: torch.device,
        components: Components | None = None,
        network: nn.Module | None = None,
    ) -> None:
        self.stored_model = stored_model
        self.device = device
        self.components = components or stored_model.build_components()
        self.network = network
        self.states = {state.name: state for state in stored_model.metadata.sites}
        self._models: dict[tuple[str, str | None, tuple[float, ...]], SegmentationModel] = {}

    @property
    def source_model(self) -> SegmentationModel:
        return self.get_model(self.stored_model.metadata.sites[0])

    @cached_property
    def parts(self) -> nn.Module | None:
        return self._load_module("parts")

    @cached_property
    def classifier(self) -> nn.Module | None:
        return self._load_module("classifier")

    def find_state(self, site_name: str | None) -> SiteMetadata | None:
        """Return the newest state that was made for `site_name`, alone or with other sites."""
        return self.stored_model.find_state(site_name)

    def get_state(self, name: str) -> SiteMetadata:
        """Return the state for the site `name`. `latest` is the newest weights without a translator."""
        if state := self.find_state(name):
            return state
        if name == LATEST_STATE_NAME:
            latest = SiteMetadata(
                name=LATEST_STATE_NAME, members=[], method="", cases=0, outcome="", seed=0, settings={}
            )
            if member_states := [state for state in self.stored_model.metadata.sites if state.is_single_member]:
                return latest.model_copy(update={"weights": member_states[-1].weights, "is_single_member": True})
            return latest
        raise create_unknown_name_error("state", name, [*self.states, LATEST_STATE_NAME])

    def route_scan(self, scan: Scan, site_name: str | None) -> Route:
        """Return the state for `site_name` if there is one, or else that of the site which `scan` resembles most."""
        if state := self.find_state(site_name):
            return Route(state, "site")
        states = list(self.states.values())
        if len(states) == 1:
            return Route(states[0], "only state")
        candidates = [state for state in states if state.signature]
        signatures = [state.signature for state in candidates if state.signature]
        descriptor = compute_descriptor(self.source_model, scan.image)
        nearest_index = find_nearest_site(descriptor, signatures, [state.cases for state in candidates])
        # An imported model's source has no signature, so it gets the scans that resemble no other site.
        if len(candidates) < len(states) and not matches_signature(descriptor, signatures[nearest_index]):
            return Route(states[0], "features")
        return Route(candidates[nearest_index], "features")

    def get_model(self, state: SiteMetadata) -> SegmentationModel:
        key = (state.weights, state.translator_weights, tuple(state.offsets))
        if key not in self._models:
            model = self.stored_model.load_model(state, self.components, self.network)
            self._models[key] = move_to_device(model, self.device)
        return self._models[key]

    def get_model_for_scan(self, state: SiteMetadata, scan: Scan) -> SegmentationModel:
        """Return the state's model, first adapted to `scan` if the state has a `per_scan` method."""
        model = self.get_model(state)
        if state.per_scan is None:
            return model
        method = build_item({"method": state.per_scan}, "method")
        return adapt_to_single_scan(model, scan, method, parts=self.parts, seed=state.seed)

    def _load_module(self, name: str) -> nn.Module | None:
        module = self.stored_model.load_auxiliary_module(name)
        return None if module is None else move_to_device(module, self.device)
