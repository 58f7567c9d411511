"""A frozen model's soft labels, computed once for each distinct patch."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from clms_monai.data.cache import TensorCache
from clms_monai.runtime.devices import autocast
from clms_monai.transforms.class_maps import foreground_probabilities


class SourceLabels:
    """Memoises the foreground probabilities of `model` in `cache`."""

    def __init__(self, model: nn.Module, cache: TensorCache) -> None:
        self.model = model
        self.cache = cache
        self._probabilities: dict[Hashable, Tensor] = {}

    def __call__(self, patches: Tensor, keys: Sequence[Hashable] = ()) -> Tensor:
        """Return (B, K, *spatial) for `patches`. Only identical patches share a key, and None is not memoised."""
        if not any(keys):
            return self._predict_batch(patches)
        return torch.cat(list(map(self._predict_patch, patches.split(1), keys, strict=True)))

    def _predict_patch(self, patch: Tensor, key: Hashable) -> Tensor:
        if key is None:
            return self._predict_batch(patch)
        # Each is computed in a batch of its own, so that rounding is the same in a resumed run.
        if key not in self._probabilities:
            self._probabilities[key] = self.cache.store_tensor(self._predict_batch(patch).cpu())
        return self._probabilities[key].to(patch.device, non_blocking=True)

    @torch.no_grad()
    def _predict_batch(self, patches: Tensor) -> Tensor:
        with autocast(patches.device):
            return foreground_probabilities(self.model(patches))
