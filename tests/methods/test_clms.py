from functools import cache

import pytest

import clms_monai
from clms_monai.methods.clms import ABLATIONS
from tests.methods.factories import find_changed_keys, prepare_run


@cache
def run_clms_step(ablation):
    """Return the non-zero loss terms of the first step, and whether the clone changed."""
    network, trainer = prepare_run("clms", steps=1, ablation=ablation)
    trainer.run()
    terms = {name: value for name, value in trainer.read_history()[0].items() if isinstance(value, float) and value}
    return terms, bool(find_changed_keys(network, trainer.method.clone.network))


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_ablation_removes_exactly_its_terms(ablation):
    all_terms, _ = run_clms_step(None)
    terms, _ = run_clms_step(ablation)
    assert all_terms.keys() - terms.keys() == set(ABLATIONS[ablation])


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_clone_is_trained_in_every_ablation_except_no_continual(ablation):
    _, is_clone_changed = run_clms_step(ablation)
    assert is_clone_changed == (ablation != "no_continual")


@pytest.mark.parametrize(
    ("ablation", "term"), [("clone_on_canonical", "consistency"), ("style_on_reconstruction", "style")]
)
def test_first_term_that_an_ablation_changes_is_its_own(ablation, term):
    all_terms, _ = run_clms_step(None)
    terms, _ = run_clms_step(ablation)
    assert next(name for name in all_terms if all_terms[name] != terms[name]) == term


def test_unknown_loss_term_in_weights_is_rejected():
    with pytest.raises(clms_monai.InputError, match=r"'styl'\. Did you mean 'style'"):
        clms_monai.CLMS(weights={"styl": 1.0})
