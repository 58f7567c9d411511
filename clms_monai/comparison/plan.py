"""The runs of an experiment. All inputs are validated here, before any run starts."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.bundle.site_router import LATEST_STATE_NAME
from clms_monai.bundle.tasks import find_model_bundle
from clms_monai.comparison.content_hashes import ContentHasher
from clms_monai.comparison.experiment import UNADAPTED, Entry, Experiment
from clms_monai.comparison.run import SOURCE, TARGET, Run, Scoring
from clms_monai.comparison.sites import Site, find_source_sites, find_target_sites
from clms_monai.config.commands import validate_adapt_options
from clms_monai.config.keys import validate_key
from clms_monai.config.overrides import format_id
from clms_monai.errors import InputError
from clms_monai.io import Case, check_cases, parse_label_map, to_file_name
from clms_monai.io.cases import normalize_name
from clms_monai.io.validation import format_truncated_list, raise_problems
from clms_monai.methods import METHODS, get_method_class
from clms_monai.methods.base import Method, Requirements
from clms_monai.redaction import get_logger
from clms_monai.runtime.devices import select_device
from clms_monai.runtime.hashing import compute_fingerprint
from clms_monai.workflows.cohort import Cohort

logger = get_logger(__name__)

# Data is identified by its content hash instead of its path, and the device does not affect the result.
_EXCLUDED_SETTINGS = ("auxiliary", "corrections", "device")


class Plan:
    """Creates the runs of an experiment. Each method receives only the inputs that it requires."""

    def __init__(self, experiment: Experiment, model: ModelFolder) -> None:
        self.experiment = experiment
        self.model = model
        # These two calls only validate their options.
        select_device(experiment.device)
        parse_label_map(experiment.label_map)
        self.targets = find_target_sites(experiment, model)
        self.sources = find_source_sites(experiment, model)
        self.config = ConfigParser.load_config_file(find_model_bundle(model) / "configs" / "adapt.json")
        self.hasher = ContentHasher()
        self._problems: list[str] = []
        self._scorings: dict[tuple[str, bool], Scoring] = {}
        self._used_options: set[str] = set()
        self._validated_cases: set[tuple[Case, bool]] = set()

    def create_runs(self) -> list[Run]:
        """Return the runs of the unadapted model, then those of each seed, so that the first seed completes early."""
        runs = []
        with self._collect_errors():
            if self._source_scorings:
                runs.append(self._create_unadapted_run(None, self.experiment.output / SOURCE, self._source_scorings))
        for site in self.targets:
            with self._collect_errors():
                directory = self._get_method_directory(site, UNADAPTED)
                scorings = {TARGET: self._get_target_scoring(site, test_only=False)}
                runs.append(self._create_unadapted_run(site.name, directory, scorings))
        for seed, site, entry in product(self.experiment.seeds, self.targets, self.experiment.methods):
            with self._collect_errors():
                runs.append(self._create_adapted_run(entry, site, seed))
        raise_problems(list(dict.fromkeys(self._problems)))
        raise_problems(self._list_unused_options())
        return runs

    def _list_unused_options(self) -> list[str]:
        """Return a message for each option that the user gave and that no run receives."""
        experiment = self.experiment
        used_options = set(self._used_options)
        if self._source_scorings:
            used_options.add("source_data")
        problems = [
            f"{name}: is not used by any run. Remove it, or add a method that uses it."
            for name in ("auxiliary", "priors", "derive_tags", "steps", "source_data")
            if getattr(experiment, name) and name not in used_options and name not in experiment.optional_names
        ]
        if isinstance(experiment.auxiliary, dict) and "auxiliary" not in experiment.optional_names:
            target_names = {normalize_name(site.name) for site in self.targets}
            for name in experiment.auxiliary:
                if normalize_name(name) not in target_names:
                    problems.append(f"auxiliary: names the site {name!r}, which is not a target site.")
        return problems

    @contextmanager
    def _collect_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._problems.append(str(error))

    def _get_method_directory(self, site: Site, name: str) -> Path:
        return self.experiment.output / "runs" / to_file_name(site.name) / to_file_name(name)

    def _validate_and_hash(self, cases: list[Case], *, labels: bool = False, tags: bool = False) -> str:
        check_cases([case for case in cases if (case, labels) not in self._validated_cases], labels=labels)
        self._validated_cases |= {(case, labels) for case in cases}
        return self.hasher.hash_cases(cases, labels=labels, tags=tags)

    def _get_target_scoring(self, site: Site, *, test_only: bool) -> Scoring:
        if (site.name, test_only) not in self._scorings:
            lacks_labels = bool(site.test_cases) and not all(case.label for case in site.cases)
            if lacks_labels and not test_only:
                logger.info("Some cases of %s have no label, so only its test cases are scored.", site.name)
            split = "test" if test_only or lacks_labels else None
            label_map = self.experiment.label_map
            cases_hash = self._validate_and_hash(site.test_cases if split else site.cases, labels=True)
            content_hash = compute_fingerprint([cases_hash, _format_label_map(label_map)])
            self._scorings[site.name, test_only] = Scoring(
                sites=[site], split=split, label_map=label_map, content_hash=content_hash
            )
        return self._scorings[site.name, test_only]

    @cached_property
    def _source_scorings(self) -> dict[str, Scoring]:
        """The scoring of the source's labelled test cases, if it has any. The model was trained on the other cases."""
        sites = [site for site in self.sources if site.test_cases and all(case.label for case in site.test_cases)]
        if not sites:
            return {}
        site_hashes = [[site.name, self._validate_and_hash(site.test_cases, labels=True)] for site in sites]
        return {
            SOURCE: Scoring(
                sites=sites, split="test", state=LATEST_STATE_NAME, content_hash=compute_fingerprint(site_hashes)
            )
        }

    @property
    def _predict_options(self) -> dict[str, Any]:
        return {"device": self.experiment.device, "batch_size": self.experiment.batch_size}

    def _create_unadapted_run(self, site: str | None, directory: Path, scorings: dict[str, Scoring]) -> Run:
        return Run(
            name=UNADAPTED,
            site=site,
            directory=directory,
            model=self.model.path,
            inputs={"model": self.model.digest},
            scorings=scorings,
            predict_options=self._predict_options,
        )

    def _create_adapted_run(self, entry: Entry, site: Site, seed: int) -> Run:
        method_type = self._resolve_method(entry)
        requirements = method_type.requirements
        options = self._select_options(entry, requirements, site)
        with_labels = _uses_labels(requirements, options)
        training_cases = site.list_adaptation_cases(with_labels=with_labels)
        self._validate_priors(options.get("priors"))
        target_supervision = _list_target_supervision(requirements, options, training_cases)
        is_test_only = bool(target_supervision)
        if is_test_only and not site.test_cases:
            raise InputError(
                f"{site.data}: {site.name} has no test split, and {entry.name} uses {target_supervision[0]}, so it "
                "cannot be scored on the cases that it adapts to. Add a split column, with train and test."
            )
        inputs = self._describe_inputs(entry, method_type, options, training_cases)
        model_path = self.model.path
        equip_options: dict[str, Any] | None = None
        lacks_parts = requirements.parts and not self.model.record["parts"]
        if requirements.source or lacks_parts:
            source_data, source_site, source_hash = self._select_source(entry)
            inputs["source data"] = source_hash
            self._used_options.add("source_data")
            if requirements.source:
                options |= {"source_data": source_data, "source_site": source_site}
            if lacks_parts:
                self._used_options.add("steps")
                inputs["parts"] = compute_fingerprint([source_hash, self.experiment.steps])[:8]
                model_path = self.experiment.output / "equipped" / inputs["parts"]
                equip_options = {"model": self.model.path, "data": source_data, "site": source_site}
                equip_options |= {"steps": self.experiment.steps, "device": self.experiment.device}
        adapt_options = {"data": site.data, "site": site.name, "method": entry.method, "seed": seed, **options}
        if entry.options and seed == self.experiment.seeds[0]:
            validate_adapt_options(model=self.model.path, output=self.experiment.output, **adapt_options)
        return Run(
            name=entry.name,
            site=site.name,
            directory=self._get_method_directory(site, entry.name) / f"seed_{seed}",
            model=model_path,
            inputs=json.loads(json.dumps(inputs, default=str)),
            scorings={TARGET: self._get_target_scoring(site, test_only=is_test_only), **self._source_scorings},
            predict_options=self._predict_options,
            adapt_options=adapt_options,
            equip_options=equip_options,
            supervision=_format_supervision(requirements, target_supervision),
            is_test_only=is_test_only,
            adapts_at_prediction=requirements.per_scan,
        )

    def _validate_priors(self, priors: list[float] | None) -> None:
        if priors and len(priors) != len(self.model.classes):
            class_names = format_truncated_list(self.model.classes)
            raise InputError(f"priors: give one area for each class, in this order: {class_names}.")

    def _describe_inputs(
        self, entry: Entry, method_type: type[Method], options: dict[str, Any], training_cases: list[Case]
    ) -> dict[str, Any]:
        """Return the hashes and settings that determine the adapted model, except those of the source site."""
        requirements = method_type.requirements
        uses_labels = _uses_labels(requirements, options)
        uses_tags = _uses_tags(requirements, options, training_cases)
        inputs = {
            "model": self.model.digest,
            "method": [entry.method, _hash_user_code(method_type)],
            "settings": {key: value for key, value in options.items() if key not in _EXCLUDED_SETTINGS},
            "defaults": [self._get_method_config(entry.method), _get_default_arguments(method_type)],
            "data": self._validate_and_hash(training_cases, labels=uses_labels, tags=uses_tags),
        }
        if auxiliary := options.get("auxiliary"):
            inputs["auxiliary data"] = self._validate_and_hash(Cohort(data=auxiliary).adaptation_cases)
        if corrections := options.get("corrections"):
            inputs["corrections"] = self.hasher.hash_path(corrections)
        return inputs

    def _resolve_method(self, entry: Entry) -> type[Method]:
        """Return the class of `entry.method`. Raise `InputError` for an override that would have no effect."""
        try:
            for key in entry.options:
                validate_key(key, {**self.config, **self.model.definitions})
                table_id, *child_keys = format_id(key).split("#")
                if table_id == "methods" and child_keys and child_keys[0] != entry.method:
                    raise InputError(f"{key} is not a setting of its method, {entry.method}.")
            # A custom bundle's `methods` table may list a class under another name.
            target = self.config["methods"].get(entry.method, {}).get("_target_", entry.method)
            return get_method_class(entry.method if entry.method in METHODS else target)
        except InputError as error:
            raise InputError(f"methods: {entry.name}: {error}") from error

    def _select_options(self, entry: Entry, requirements: Requirements, site: Site) -> dict[str, Any]:
        """Return the experiment's options that the method uses, overridden by those of `entry`."""
        experiment = self.experiment
        options: dict[str, Any] = {"steps": experiment.steps, "batch_size": experiment.batch_size}
        options["device"] = experiment.device
        entry_keys = {format_id(key) for key in entry.options}
        for name in ("steps", "batch_size"):
            if f"methods#{entry.method}#{name}" in entry_keys:
                del options[name]  # the entry's own value takes precedence
        if requirements.auxiliary:
            options["auxiliary"] = self._select_auxiliary(site)
        if requirements.tags:
            options |= {"priors": experiment.priors, "derive_tags": experiment.derive_tags or None}
        if requirements.labels == "required" or (options | entry.options).get("derive_tags"):
            options["label_map"] = experiment.label_map
        self._used_options |= options.keys() - entry.options.keys()
        return {key: value for key, value in (options | entry.options).items() if value is not None}

    def _select_auxiliary(self, site: Site) -> Path | None:
        auxiliary = self.experiment.auxiliary
        if not isinstance(auxiliary, dict):
            return auxiliary
        for name, path in auxiliary.items():
            if normalize_name(name) == normalize_name(site.name):
                return path
        raise InputError(f"auxiliary: names {format_truncated_list(auxiliary)}, and not the site {site.name}.")

    def _select_source(self, entry: Entry) -> tuple[Path, str | None, str]:
        """Return the source's data, the site to select from it, and the content hash of its training cases."""
        if not self.sources:
            raise InputError(f"{entry.name} needs labelled scans of the source site. Give them with source_data.")
        data = self.sources[0].data
        names = [site.name for site in self.sources]
        training_cases = [case for site in self.sources for case in site.list_training_cases()]
        # If the site is None, `adapt` and `equip` select the rows of all the model's source sites.
        site_name = names[0] if len(names) == 1 else None
        return data, site_name, self._validate_and_hash(training_cases, labels=True)

    def _get_method_config(self, method: str) -> dict[str, Any]:
        """Return the part of adapt.json that configures `method`, so that editing another method invalidates no run."""
        row = self.config["methods"].get(method)
        presets = self.config.get("presets", {})
        preset = presets.get(self.model.record["preset"], presets.get("full", {}))
        return {"row": row, "preset": {key: value for key, value in preset.items() if key in json.dumps(row)}}


def _uses_tags(requirements: Requirements, options: dict[str, Any], training_cases: list[Case]) -> bool:
    has_tags = bool(options.get("derive_tags")) or any("tags" in case.extra for case in training_cases)
    return requirements.tags and has_tags


def _uses_labels(requirements: Requirements, options: dict[str, Any]) -> bool:
    """Return whether a run opens the labels of the target site."""
    return requirements.labels == "required" or (requirements.tags and bool(options.get("derive_tags")))


def _list_target_supervision(
    requirements: Requirements, options: dict[str, Any], training_cases: list[Case]
) -> list[str]:
    """Return the kinds of annotation of the target's `training_cases` that the method receives."""
    supervision = []
    if requirements.labels == "required":
        supervision.append("target labels")
    if _uses_tags(requirements, options, training_cases):
        supervision.append("target tags")
    if "corrections" in options:
        supervision.append("corrected masks")
    return supervision


def _format_supervision(requirements: Requirements, target_supervision: list[str]) -> str:
    """Return the text of the table's `supervision` column."""
    supervision = []
    if requirements.source:
        supervision.append("source data")
    if requirements.parts:
        supervision.append("parts from the source")
    supervision += target_supervision
    if requirements.tags:
        supervision.append("size prior")
    return ", ".join(supervision) or "none"


def _format_label_map(label_map: Any) -> list[str]:
    return sorted(map(str, parse_label_map(label_map).items()))


def _get_default_arguments(method_type: type[Method]) -> dict[str, Any]:
    """Return the default arguments of the class, which a new release may change."""
    arguments = inspect.signature(method_type).parameters.values()
    defaults = {item.name: item.default for item in arguments if isinstance(item.default, int | float | str | tuple)}
    return {"full": defaults, "compact": dict(method_type.compact)}


def _hash_user_code(method_type: type[Method]) -> str | None:
    """Return the hash of the source code of a user's class, or None for a built-in method."""
    if not method_type.__module__.startswith("clms_monai."):
        with suppress(OSError, TypeError):
            return compute_fingerprint(inspect.getsource(method_type))
    return None
