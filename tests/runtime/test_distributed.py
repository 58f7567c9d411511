"""The logic of `runtime.distributed`, on a mock process group. Real process groups are tested with the engine."""

import logging
from unittest.mock import MagicMock

import pytest
import torch

from clms_monai.errors import InputError
from clms_monai.runtime import distributed


@pytest.fixture
def mock_dist(monkeypatch):
    """`torch.distributed` in rank 1 of 2."""
    dist = MagicMock(DistError=torch.distributed.DistError)
    dist.get_world_size.return_value = 2
    dist.get_rank.return_value = 1
    dist.is_initialized.side_effect = lambda: dist.init_process_group.called
    monkeypatch.setattr(distributed, "dist", dist)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    yield dist
    distributed.leave_processes()


def test_leave_processes_restores_the_logger_level(mock_dist, caplog):
    caplog.set_level(logging.DEBUG, "clms_monai")
    distributed.join_processes()
    assert logging.getLogger("clms_monai").level == logging.WARNING
    distributed.leave_processes()
    assert logging.getLogger("clms_monai").level == logging.DEBUG


@pytest.mark.parametrize(
    "error",
    [torch.distributed.DistBackendError("timeout"), RuntimeError("[gloo/transport/tcp/pair.cc:545] Read error")],
)
def test_communication_error_becomes_input_error(mock_dist, error):
    distributed.join_processes()
    with pytest.raises(InputError, match="Another process"), distributed.synchronize_exit():
        raise error


def test_other_runtime_error_propagates(mock_dist):
    distributed.join_processes()
    with pytest.raises(RuntimeError, match=r"^skip connection$"), distributed.synchronize_exit():
        raise RuntimeError("skip connection")
