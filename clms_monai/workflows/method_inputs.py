"""Loading only the inputs that a method requires."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.bundle.site_router import SiteRouter
from clms_monai.data.cache import TensorCache
from clms_monai.data.scan import Scan
from clms_monai.engine.adaptation import AdaptationInputs
from clms_monai.errors import InputError
from clms_monai.io import Case, check_cases
from clms_monai.methods.base import Requirements
from clms_monai.transforms.class_maps import to_foreground_masks
from clms_monai.workflows.cohort import Cohort
from clms_monai.workflows.corrections import apply_corrections
from clms_monai.workflows.scan_loading import ScanLoader


@dataclass(kw_only=True)
class MethodInputs:
    """The options of `adapt` that give a method more than the site's scans.

    Attributes:
        corrections_are_reviewed: a user approved each mask in `corrections`, so it is a label even if it equals the
            model's prediction.
    """

    auxiliary: Path | None = None
    label_map: Any = None
    source_data: Path | None = None
    source_site: str | None = None
    priors: Sequence[float] | None = None
    derive_tags: bool | None = None
    corrections: Path | None = None
    corrections_are_reviewed: bool = False

    def validate_options(self, method_name: str, requirements: Requirements, stored_model: ModelFolder) -> None:
        """Raise `InputError` for an option that is missing, or that the method would not use."""
        if requirements.source and not self.source_data:
            raise InputError(
                f"The method {method_name} is not source-free. Give the source's labelled scans as source_data."
            )
        if requirements.parts and not stored_model.metadata.parts:
            raise InputError(
                f"{stored_model.path}: lacks the parts that {method_name} needs. Run `clms equip` at the source site."
            )
        supported_options = {
            "auxiliary": requirements.auxiliary,
            "label_map": self._reads_labels(requirements),
            "source_data": requirements.source,
            "source_site": requirements.source,
            "priors": requirements.tags,
            "derive_tags": requirements.tags,
            "corrections": requirements.labels == "optional",
        }
        for option, is_supported in supported_options.items():
            if getattr(self, option) and not is_supported:
                raise InputError(f"{option} is not supported by method={method_name!r}.")
        if self.priors and len(self.priors) != len(stored_model.classes):
            class_names = ", ".join(stored_model.classes)
            raise InputError(f"priors: give one area for each class, in this order: {class_names}.")

    def load_inputs(
        self, requirements: Requirements, router: SiteRouter, cohort: Cohort, cache: TensorCache
    ) -> AdaptationInputs:
        """Return the scans of `cohort`, and the auxiliary and source scans if the options name any."""
        stored_model = router.stored_model
        channel_count = stored_model.metadata.in_channels
        loader = ScanLoader(router.source_model, cache, stored_model.metadata.class_values)
        target_cases = self._select_target_cases(requirements, cohort, router)
        source_cases = []
        if self.source_data:
            source_cohort = Cohort(data=self.source_data, site=self.source_site, model_channel_count=channel_count)
            source_cases = select_source_cases(stored_model, source_cohort)
            check_cases(source_cases, labels=True)
        scans = self._load_target_scans(requirements, stored_model, target_cases, loader)
        auxiliary_scans = []
        if self.auxiliary:
            auxiliary_cohort = Cohort(data=self.auxiliary, model_channel_count=channel_count)
            auxiliary_cohort.log_selection(auxiliary_cohort.adaptation_cases, "the auxiliary images")
            auxiliary_scans = loader.load_images(auxiliary_cohort.adaptation_cases)
        source_scans = []
        if source_cases:
            source_scans = loader.load_labelled(source_cases, label_map=stored_model.metadata.label_map)
        return AdaptationInputs(scans=scans, auxiliary=auxiliary_scans, source=source_scans, priors=self.priors)

    def _reads_labels(self, requirements: Requirements) -> bool:
        """Return whether the manifest's labels are opened."""
        return requirements.labels == "required" or bool(self.derive_tags)

    def _select_target_cases(self, requirements: Requirements, cohort: Cohort, router: SiteRouter) -> list[Case]:
        """Return the cases to adapt on. With `corrections`, their labels are the corrected masks."""
        cases = cohort.supervised_adaptation_cases if self._reads_labels(requirements) else cohort.adaptation_cases
        cohort.log_selection(cases, "adaptation")
        if not self.corrections:
            return cases
        comparison_router = None if self.corrections_are_reviewed else router
        return apply_corrections(Path(self.corrections), cohort, cases, comparison_router)

    def _load_target_scans(
        self, requirements: Requirements, stored_model: ModelFolder, cases: list[Case], loader: ScanLoader
    ) -> list[Scan]:
        if self.corrections:
            return loader.load_labelled(cases, may_lack_labels={case.id for case in cases})
        if not self._reads_labels(requirements):
            has_tags = requirements.tags and any("tags" in case.extra for case in cases)
            return loader.load_images(cases, with_tags=has_tags)
        scans = loader.load_labelled(cases, label_map=self.label_map or stored_model.metadata.label_map)
        if self.derive_tags:
            for scan in scans:
                assert scan.label is not None
                scan.tags = to_foreground_masks(scan.label[0], len(stored_model.classes)).any(dim=(1, 2)).T
                if requirements.labels != "required":
                    scan.label = None
        return scans


def select_source_cases(stored_model: ModelFolder, cohort: Cohort) -> list[Case]:
    """Return the `train` cases. Of several sites only the model's source counts, so no target label is opened."""
    cases = [case for case in cohort.train if case.label or "plus" not in case.extra] or cohort.train
    if len(cohort.sites) > 1:
        source_names = [name.casefold() for name in stored_model.metadata.sites[0].members]
        cases = [case for case in cases if (case.site or "").casefold() in source_names]
    if not cases:
        raise InputError(
            f"{cohort.data}: has the sites {', '.join(cohort.sites)}. Say which one is the model's source."
        )
    cohort.log_selection(cases, "the source data")
    return cases
