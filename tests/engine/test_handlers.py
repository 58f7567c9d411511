import sys
from unittest.mock import MagicMock, call

import pytest

from clms_monai.engine.handlers import SelectionHandler, TensorBoardHandler
from clms_monai.errors import DivergedError
from tests.engine.factories import create_trainer


@pytest.fixture
def tensorboard_handler(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", MagicMock())
    return TensorBoardHandler(tmp_path)


def test_tensorboard_receives_each_step_once(tensorboard_handler):
    create_trainer(lambda weight, batch: weight, steps=2, handlers=[tensorboard_handler]).run()
    assert tensorboard_handler.writer.add_scalar.call_args_list == [call("term", 0, 1), call("term", -1, 2)]


def test_tensorboard_writer_is_closed_after_an_error(tensorboard_handler):
    with pytest.raises(DivergedError):
        create_trainer(lambda weight, batch: weight.log(), handlers=[tensorboard_handler]).run()
    tensorboard_handler.writer.close.assert_called_once()


def test_model_with_a_non_finite_parameter_is_not_a_candidate():
    selector = MagicMock()
    with pytest.raises(DivergedError):
        create_trainer(lambda weight, batch: weight.sqrt(), handlers=[SelectionHandler(selector)]).run()
    selector.add_candidate.assert_not_called()
