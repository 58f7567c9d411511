from types import SimpleNamespace

import torch

from clms_monai.selection.selector import CandidateSelector


def add_candidates(scores, **options):
    """Offer one model for each score, whose weight is its step."""
    remaining_scores = iter(scores)
    selector = CandidateSelector(SimpleNamespace(score=lambda model: {"score": next(remaining_scores)}), **options)
    model = torch.nn.Linear(1, 1)
    for step in range(len(scores)):
        model.weight.data.fill_(step)
        selector.add_candidate(model, step)
    return selector


def test_later_candidate_must_exceed_the_penalty():
    selector = add_candidates([0.5, 0.7, 0.71, 0.73], candidate_penalty=0.02)
    assert selector.best_candidate["step"] == selector.best_weights["weight"].item() == 1


def test_selector_stops_after_consecutive_worse_candidates():
    assert not add_candidates([0.5, 0.7, 0.6], early_stopping_count=2).should_stop
    assert add_candidates([0.5, 0.7, 0.6, 0.6], early_stopping_count=2).should_stop
