"""Selection of the best candidate model of a run."""

from typing import Any

from torch import Tensor

from clms_monai.io.tensors import copy_weights
from clms_monai.models.model import SegmentationModel
from clms_monai.redaction import get_logger
from clms_monai.runtime.distributed import broadcast_object
from clms_monai.selection.validators import Scores, Validator

logger = get_logger(__name__)


class CandidateSelector:
    """Scores each candidate with `validator`, and stores the weights of the best.

    Args:
        early_stopping_count: stop after this many consecutive candidates that are not the best. None never stops.
        candidate_penalty: subtracted from a candidate's score for each earlier candidate.

    Attributes:
        candidates: the `step` and the scores of each candidate.
    """

    def __init__(
        self, validator: Validator, *, early_stopping_count: int | None = None, candidate_penalty: float = 0.0
    ) -> None:
        self.validator = validator
        self.early_stopping_count = early_stopping_count
        self.candidate_penalty = candidate_penalty
        self.candidates: list[Scores] = []
        self.best_weights: dict[str, Tensor] = {}

    @property
    def best_index(self) -> int:
        return max(range(len(self.candidates)), key=self._compute_penalised_score)

    @property
    def best_candidate(self) -> Scores:
        return self.candidates[self.best_index]

    @property
    def should_stop(self) -> bool:
        if not (self.early_stopping_count and self.candidates):
            return False
        return len(self.candidates) - 1 - self.best_index >= self.early_stopping_count

    def add_candidate(self, model: SegmentationModel, step: int) -> None:
        scores = broadcast_object(self.validator.score(model))
        self.candidates.append({"step": step, **scores})
        logger.info("candidate at step %d: score %.3f", step, scores["score"])
        if self.best_index == len(self.candidates) - 1:
            self.best_weights = copy_weights(model)

    def state_dict(self) -> dict[str, Any]:
        return {"candidates": self.candidates, "best_weights": self.best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.candidates = state["candidates"]
        self.best_weights = state["best_weights"]

    def _compute_penalised_score(self, index: int) -> float:
        return self.candidates[index]["score"] - self.candidate_penalty * index
