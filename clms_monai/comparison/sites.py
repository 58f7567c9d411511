"""The cases of the target sites, and of the source."""

from dataclasses import dataclass
from pathlib import Path

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.comparison.experiment import Experiment
from clms_monai.errors import InputError
from clms_monai.io import Case, find_cases
from clms_monai.io.cases import normalize_name
from clms_monai.io.discovery.search import select_cases
from clms_monai.io.validation import format_truncated_list
from clms_monai.workflows.cohort import Cohort

UNNAMED_SITE = "target"


@dataclass(frozen=True)
class Site:
    """The rows of `data` whose site is `name`."""

    data: Path
    name: str
    cases: list[Case]

    @classmethod
    def read(cls, data: Path, name: str) -> Site:
        cases = find_cases(data, site=name)
        return cls(data, cases[0].site or name, cases)

    @property
    def test_cases(self) -> list[Case]:
        return [case for case in self.cases if case.split == "test"]

    def list_training_cases(self) -> list[Case]:
        """Return the cases that `adapt` and `equip` take from a source site."""
        return Cohort(data=self.data, site=self.name).train

    def list_adaptation_cases(self, *, with_labels: bool) -> list[Case]:
        """Return the cases that `adapt` takes from a target site, for a run `with_labels` or without."""
        cohort = Cohort(data=self.data, site=self.name)
        return cohort.supervised_adaptation_cases if with_labels else cohort.adaptation_cases


def find_target_sites(experiment: Experiment, model: ModelFolder) -> list[Site]:
    """Return the sites that `experiment.sites` names, or else all sites of `data` that are new to `model`."""
    data = experiment.data
    available_names = _list_site_names(data)
    if not available_names:
        names = experiment.sites or [UNNAMED_SITE]
        if len(names) > 1:
            raise InputError(
                f"{data}: has no site column, so it cannot be divided into {format_truncated_list(names)}."
            )
    else:
        names = experiment.sites or _filter_new_names(available_names, model, experiment.source_site)
    if not names:
        raise InputError(
            f"{data}: the model was trained on or adapted to all its sites ({format_truncated_list(available_names)}). "
            "Name the targets with the option sites."
        )
    sites = [Site.read(data, name) for name in names]
    return list({site.name: site for site in sites}.values())


def find_source_sites(experiment: Experiment, model: ModelFolder) -> list[Site]:
    """Return the model's source sites, which may be several, from `source_data` or else from `data`."""
    data = experiment.source_data or experiment.data
    expected_names = [experiment.source_site] if experiment.source_site else model.sites[0]["members"]
    available_names = _list_site_names(data)
    matching_names = [name for name in available_names if normalize_name(name) in map(normalize_name, expected_names)]
    if experiment.source_data and not available_names:
        matching_names = ["+".join(expected_names)]
    if not matching_names and (experiment.source_data or experiment.source_site):
        raise InputError(
            f"{data}: has no case of the source site {format_truncated_list(expected_names)}; "
            f"it has {format_truncated_list(available_names) or 'no sites'}. "
            "Set source_data and source_site to the source's scans."
        )
    return [Site.read(data, name) for name in matching_names]


def _filter_new_names(names: list[str], model: ModelFolder, source_site: str | None) -> list[str]:
    known_names = {normalize_name(name) for site in model.sites for name in site["members"]}
    known_names.add(normalize_name(source_site or ""))
    return [name for name in names if normalize_name(name) not in known_names]


def _list_site_names(data: Path) -> list[str]:
    # Case ids need to be unique only within a site, so they are not validated here.
    cases, _ = select_cases(data, None, None, None)
    return list(dict.fromkeys(case.site for case in cases if case.site))
