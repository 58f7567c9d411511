"""The order in which Next Sample offers cases."""

import time
from collections import Counter
from typing import Any

from clms_monai.errors import InputError
from clms_monai.redaction import get_logger
from clms_monai.server.loaded_model import LoadedModel
from clms_monai.server.studies import Studies

logger = get_logger(__name__)

_SCORING_TIMEOUT_SECONDS = 20


class ReviewQueue:
    """Orders the cases without a correction by how often they were offered, then by one model's review score."""

    def __init__(self, model: LoadedModel, studies: Studies) -> None:
        self.model = model
        self._studies = studies
        self._scores: dict[str, float] = {}
        self._failed_ids: set[str] = set()
        self._offer_counts: Counter[str] = Counter()

    def select_next_case(self) -> dict[str, Any] | None:
        """Return the `id` and `quality` of the case to correct next, or None if there is none."""
        pending_ids = [case_id for case_id in self._studies.cases if not self._studies.find_correction(case_id)]
        self._score_cases(pending_ids)
        scored_ids = [case_id for case_id in pending_ids if case_id in self._scores]
        if not scored_ids:
            return None
        case_id = min(scored_ids, key=lambda key: (self._offer_counts[key], self._scores[key], key))
        self._offer_counts[case_id] += 1
        return {"id": case_id, "quality": self._scores[case_id], "rated": len(scored_ids), "waiting": len(pending_ids)}

    def _score_cases(self, case_ids: list[str]) -> None:
        """Score new cases until the timeout, but continue until at least one of `case_ids` has a score."""
        deadline = time.monotonic() + _SCORING_TIMEOUT_SECONDS
        has_score = any(case_id in self._scores for case_id in case_ids)
        for case_id in case_ids:
            if has_score and time.monotonic() > deadline:
                return
            if case_id in self._scores or case_id in self._failed_ids:
                continue
            try:
                self._scores[case_id] = self.model.segment_case(self._studies.get_case(case_id))["quality"]
                has_score = True
            except InputError as error:
                self._failed_ids.add(case_id)
                logger.warning("Next Sample skips case %s, which cannot be segmented. %s", case_id, error)
