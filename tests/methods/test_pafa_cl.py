import pytest

from tests.methods.factories import prepare_run


@pytest.mark.parametrize("class_count", [1, 3])
def test_pafa_contrast_loss_is_positive(class_count):
    _, trainer = prepare_run("pafa_cl", class_count)
    trainer.run()
    assert trainer.read_history()[-1]["contrast"] > 0
