"""The cases table, and the statistics that are computed from it."""

from collections.abc import Mapping, Sequence

import pandas as pd

from clms_monai.evaluation import statistics


class Results:
    """The tables of one evaluation.

    `comparisons` and `difficulty` are empty for a single model. `forgetting` also needs several sites.

    Args:
        cases: one row per case, model and class.
        stages: for each model, the stages that it was trained or adapted in; see `statistics.Stage`.
        seed: of the bootstrap.
        all_pairs: whether to test all pairs of models, instead of each model against the first.
    """

    def __init__(
        self,
        cases: pd.DataFrame,
        stages: Mapping[str, Sequence[statistics.Stage]],
        *,
        seed: int = 0,
        all_pairs: bool = False,
    ) -> None:
        self.cases = cases
        self.models: list[str] = list(cases["model"].unique())
        self.classes: list[str] = list(cases["class"].unique())
        self.summary = statistics.summarise_metrics(cases, seed)
        self.overall_site: str = self.summary["site"].iloc[0]  # the `site` of the rows that cover every case
        self.comparisons = self.difficulty = self.forgetting = pd.DataFrame()
        if len(self.models) > 1:
            self.comparisons = statistics.compare_models(cases, seed, all_pairs=all_pairs)
            self.difficulty = statistics.split_by_difficulty(cases, seed)
            if cases["site"].nunique() > 1:
                self.forgetting = statistics.compute_forgetting(cases, stages)

    def get_dataframes(self) -> dict[str, pd.DataFrame]:
        """Return the tables that are not empty, by name."""
        names = ("cases", "summary", "comparisons", "difficulty", "forgetting")
        return {name: getattr(self, name) for name in names if len(getattr(self, name))}
