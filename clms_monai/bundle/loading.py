"""Loading a stored model for use in memory."""

from pathlib import Path

import torch

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.models.model import SegmentationModel
from clms_monai.runtime.devices import move_to_device, select_device


def load_model(path: str | Path, *, site: str | None = None, device: str | torch.device = "cpu") -> SegmentationModel:
    """Return one site's model from the model directory `path`.

    Its `predict` takes a scan as `read_image` returns it, because preprocessing needs the scan's geometry.

    Args:
        site: the site whose weights and translator are loaded; by default, the one that was added last.
    """
    stored_model = ModelFolder(Path(path).expanduser())
    return move_to_device(stored_model.load_model(stored_model.get_fixed_state(site)), select_device(device))
