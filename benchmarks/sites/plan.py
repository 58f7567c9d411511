"""The runs that each table needs."""

from dataclasses import dataclass, field
from typing import Any

from clms_monai.methods import METHODS, get_method_class
from clms_monai.methods.base import Requirements
from clms_monai.methods.clms import ABLATIONS as CLMS_ABLATIONS

SOURCE_SITE_BY_TASK = {"prostate": "runmc", "polyp": "clinicdb", "fundus": "retcam", "cardiac": "acdc"}
TASK_BY_SITE = {
    **dict.fromkeys(("runmc", "ucl", "bidmc"), "prostate"),
    **dict.fromkeys(("clinicdb", "kvasir"), "polyp"),
    **dict.fromkeys(("retcam", "neo", "chase"), "fundus"),
    "acdc": "cardiac",
}
CLASSES_BY_TASK = {"cardiac": ["right_ventricle", "myocardium", "left_ventricle"]}
TARGET_SITES = ("ucl", "bidmc", "kvasir", "neo")
METHOD_COMPARISON_SITES = ("ucl", "bidmc", "kvasir")
SEEDS = (0, 1, 2)

# The settings of `clms_plus` that disable each of its components.
CLMS_PLUS_ABLATIONS: dict[str, dict[str, Any]] = {
    "alignment": {"translate": False, "reestimate": False},
    "area band": {"hold_volume": False},
    "whole-scan labels": {"whole_scans": False},
    "mixing and confidence": {"mixing": 0, "confidence": 0},
}
# For each component, the sites at which it is active, and the seeds of its ablation there.
ABLATION_SEEDS: dict[str, dict[str, tuple[int, ...]]] = {
    "alignment": {"ucl": (0,), "bidmc": (0,)},
    "area band": {"ucl": (0,), "bidmc": (0,)},
    "whole-scan labels": {"ucl": (0,), "bidmc": (0,)},
    "mixing and confidence": {"kvasir": SEEDS},
}
_CLMS_ABLATION_STEPS = 100

# The search tries each of these learning rates, a tenth of it, and ten times it.
_SEARCH_LEARNING_RATES = {
    **dict.fromkeys(("tent", "fsm", "iapc", "tta"), 1e-3),
    **dict.fromkeys(("pafa_cl", "tsf", "adami", "adaent", "adasource", "lwf", "icarl"), 1e-4),
    "crots": 1e-5,
    "cda": 5e-5,
    "adaptsegnet": 2.5e-3,
}
_SEARCH_STEPS = {"tent": 15, "tta": 5}
_DEFAULT_SEARCH_STEPS = 20


@dataclass(frozen=True)
class Run:
    """One adaptation. By default it adapts to the site's `train` images, and all cases of the site are scored.

    At a source site, the `test` cases are both adapted to and scored.

    Attributes:
        recipe: the source model's training recipe, or a network of `stock_bundles`.
        case_limit: only this many `train` cases are adapted to and scored.
        shift: a synthetic shift that is applied to the scans.
        ablation: one of `CLMS_PLUS_ABLATIONS`, or an ablation of `clms`.
        previous_run: the run whose model this one adapts, instead of the source model.
    """

    site: str
    method: str = "clms_plus"
    recipe: str = "paper"
    seed: int = 0
    case_limit: int | None = None
    shift: str | None = None
    ablation: str | None = None
    lr: float | None = None
    steps: int | None = None
    previous_run: Run | None = field(default=None, repr=False)

    @property
    def task(self) -> str:
        return TASK_BY_SITE[self.site]

    @property
    def source_site(self) -> str:
        return SOURCE_SITE_BY_TASK[self.task]

    @property
    def cohort_name(self) -> str:
        return "-".join(str(part) for part in (self.site, self.case_limit, self.shift) if part)

    @property
    def requirements(self) -> Requirements:
        return get_method_class(self.method).requirements

    @property
    def reads_labels(self) -> bool:
        """Whether the method reads the target's labels, directly or to derive slice tags."""
        return self.requirements.labels == "required" or self.requirements.tags

    @property
    def scored_split(self) -> str | None:
        """The split that is scored, or None for all cases."""
        return "test" if self.reads_labels or self.lr else None

    @property
    def name(self) -> str:
        parts = [self.cohort_name, self.recipe, self.method, f"seed{self.seed}"]
        if self.lr:
            parts.append(f"lr{self.lr}")
        if self.steps:
            parts.append(f"steps{self.steps}")
        if self.ablation:
            parts.append(f"without-{self.ablation}")
        if self.previous_run:
            parts.append("continued")
        return "-".join(parts)

    def get_method_overrides(self) -> dict[str, Any]:
        """Return the config overrides of the method's settings."""
        settings: dict[str, Any] = {}
        if self.lr:
            settings["lr"] = self.lr
        if self.ablation in CLMS_ABLATIONS:
            settings["ablation"] = self.ablation
        elif self.ablation:
            settings |= CLMS_PLUS_ABLATIONS[self.ablation]
        return {f"methods#{self.method}#{key}": value for key, value in settings.items()}


def _plan_ablation_runs() -> list[Run]:
    runs = []
    for ablation, seeds_by_site in ABLATION_SEEDS.items():
        for site, seeds in seeds_by_site.items():
            for seed in seeds:
                runs += [Run(site, seed=seed), Run(site, seed=seed, ablation=ablation)]
    return runs


CONTINUAL_RUN = Run("bidmc", previous_run=Run("ucl"))
RUNS_BY_TABLE = {
    "main": [
        *(Run(site, method) for method in ("clms", "supervised") for site in TARGET_SITES),
        *(Run(site, seed=seed) for seed in SEEDS for site in TARGET_SITES),
    ],
    "safety": [
        *(Run(site, recipe="robust") for site in ("ucl", "kvasir", "neo", "bidmc")),
        Run("runmc"),
        Run("ucl", case_limit=1),
        Run("kvasir", case_limit=10),
        Run("chase"),
        *(Run("runmc", shift=shift) for shift in ("gamma", "noise", "bias field", "field of view")),
        Run("retcam", shift="blur"),
        Run("clinicdb", shift="colour cast"),
    ],
    "continual": [Run("ucl"), CONTINUAL_RUN],
    "judge": [Run(site) for site in TARGET_SITES],
    "ablation": _plan_ablation_runs(),
    "cardiac": [
        Run("acdc", recipe=recipe, shift=shift)
        for recipe in ("robust", "paper")
        for shift in ("gamma", "bias field", "steep bias field")
    ],
    "imported": [Run(site, recipe=network) for network in ("unet", "segresnet") for site in ("ucl", "bidmc")],
    "search": [
        Run("ucl", method, lr=float(f"{lr * factor:.2g}"), steps=_SEARCH_STEPS.get(method, _DEFAULT_SEARCH_STEPS))
        for method, lr in _SEARCH_LEARNING_RATES.items()
        for factor in (0.1, 1, 10)
    ],
    "methods": [
        Run(site, method)
        for site in METHOD_COMPARISON_SITES
        for method in METHODS
        if (site, method) != ("kvasir", "tta")
    ],
    "clms_ablation": [
        Run("bidmc", "clms", ablation=ablation, steps=_CLMS_ABLATION_STEPS) for ablation in (None, *CLMS_ABLATIONS)
    ],
}
