import pytest

from clms_monai.errors import DivergedError
from tests.engine.factories import create_trainer


@pytest.mark.parametrize("chunk", [None, 1, 2])
def test_chunks_accumulate_the_gradient_of_the_whole_batch(chunk):
    trainer = create_trainer(lambda weight, batch: (weight * batch["values"]).mean(), steps=1, chunk=chunk)
    trainer.run()
    assert trainer.method.weight.item() == pytest.approx(-2)


def test_non_finite_loss_names_the_term_and_the_step():
    trainer = create_trainer(lambda weight, batch: (weight + 0.25).sqrt())
    with pytest.raises(DivergedError, match="Loss 'term' is nan at step 2"):
        trainer.run()


def test_non_finite_parameter_after_the_last_step_is_an_error():
    trainer = create_trainer(lambda weight, batch: weight.sqrt(), steps=1)  # a finite loss with an infinite gradient
    with pytest.raises(DivergedError, match="A parameter is not finite after step 1"):
        trainer.run()
