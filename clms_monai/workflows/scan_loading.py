"""Reading cases, and bringing them to a model's grid."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from monai.data import MetaTensor
from torch import Tensor

from clms_monai.data.cache import TensorCache
from clms_monai.data.scan import Scan
from clms_monai.error_messages import prefix_errors
from clms_monai.errors import InputError
from clms_monai.interop.monai_bundle.steps import flatten_transforms
from clms_monai.io import Case, check_cases, parse_label_map, read_case, read_case_label
from clms_monai.io.validation import collect_problems, raise_problems
from clms_monai.models.model import SegmentationModel
from clms_monai.runtime.allocator import iterate_with_heap_trim
from clms_monai.transforms.orient import OrientSlicesd
from clms_monai.transforms.tags import create_tag_masks


def preprocess_case(model: SegmentationModel, case: Case, image: MetaTensor, label: MetaTensor | None = None) -> Scan:
    """Return `model.preprocess` of a case's `image` and `label`, with the case's file named in any error."""
    with prefix_errors(case.images[0]):
        return model.preprocess(image, label, case=case.id)


@dataclass(frozen=True)
class ScanLoader:
    """Decodes each case once, for `model`. One error lists the problems of all cases.

    Attributes:
        class_values: the values of the model's own masks, if those are not 1 to K.
    """

    model: SegmentationModel
    cache: TensorCache = field(default_factory=TensorCache)
    class_values: Sequence[int] | None = None

    def load_images(self, cases: Sequence[Case], *, with_tags: bool = False) -> list[Scan]:
        """Load `cases` without opening any label. `with_tags` reads the manifest's `tags` column."""
        check_cases(cases, labels=False)
        return self._load_cases(cases, with_labels=False, with_tags=with_tags)

    def load_labelled(
        self, cases: Sequence[Case], *, label_map: Mapping | str | None = None, may_lack_labels: Collection[str] = ()
    ) -> list[Scan]:
        """Load `cases` with their labels, which only the cases with the ids `may_lack_labels` need not have."""
        check_cases(cases, labels=True, may_lack_labels=may_lack_labels)
        return self._load_cases(cases, with_labels=True, label_map=parse_label_map(label_map))

    def _load_cases(
        self, cases: Sequence[Case], *, with_labels: bool, with_tags: bool = False, label_map: Mapping | None = None
    ) -> list[Scan]:
        scans: list[Scan] = []
        problems: list[str] = []
        for case in iterate_with_heap_trim(cases):
            with collect_problems(problems, case.id):
                image = read_case(case)
                label = self._read_label(case, image, label_map) if with_labels and case.label else None
                scan = preprocess_case(self.model, case, image, label)
                scan.image = self.cache.store_tensor(scan.image)
                if scan.label is not None:
                    scan.label = self.cache.store_tensor(scan.label)
                if with_tags:
                    scan.tags = self._read_tags(case, image)
                scans.append(scan)
        raise_problems(problems)
        return scans

    def _read_label(self, case: Case, image: MetaTensor, label_map: Mapping | None) -> MetaTensor:
        class_names = self.model.spec.class_names
        return read_case_label(
            case, like=image, classes=class_names, label_map=label_map, class_values=self.class_values
        )

    def _read_tags(self, case: Case, image: MetaTensor) -> Tensor:
        """Return the case's tags (slices, K) on the network's grid."""
        if "tags" not in case.extra:
            raise InputError("has no tags, and other cases have. Write none if no slice shows any class.")
        steps = flatten_transforms(self.model.preprocessing)
        plane = next((step.plane for step in steps if isinstance(step, OrientSlicesd)), "axial")
        class_tags = []
        # As masks, the tags follow every reorientation and crop of the slices.
        for mask in create_tag_masks(case.extra["tags"], self.model.spec.class_names, image, plane):
            label = preprocess_case(self.model, case, image, mask).label
            assert label is not None
            class_tags.append(label.bool().any(dim=(0, 1, 2)))
        return torch.stack(class_tags, dim=1)


def list_scan_tensors(*scan_groups: Sequence[Scan]) -> list[Tensor | None]:
    """Return every tensor of the scans, for a run's fingerprint."""
    return [tensor for scans in scan_groups for scan in scans for tensor in (scan.image, scan.label, scan.tags)]
