"""The commands, called from Python, leave the caller's process as it was."""

import logging
import random
import sys

import numpy as np
import pytest
import torch

import clms_monai
from tests.tiny_models import TINY_MODEL_OPTIONS


def capture_global_state():
    loggers = [logging.root, *map(logging.getLogger, list(logging.root.manager.loggerDict))]
    return {
        "torch_rng": torch.get_rng_state().tolist(),
        "numpy_rng": (np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "python_rng": random.getstate(),
        "sys.path": list(sys.path),
        "logger_levels": {logger.name: logger.level for logger in loggers},
        "logger_handlers": (list(logging.root.handlers), list(logging.getLogger("clms_monai").handlers)),
        "grad_mode": torch.is_grad_enabled(),
        "deterministic": (torch.backends.cudnn.deterministic, torch.are_deterministic_algorithms_enabled()),
    }


@pytest.mark.parametrize("command", ["train", "adapt", "predict"])
def test_command_leaves_global_state_unchanged(tmp_path, phantoms, source_model, command):
    options = {
        "train": {**TINY_MODEL_OPTIONS, "steps": 1, "batch_size": 2},
        "adapt": {"model": source_model, "steps": 1, "batch_size": 2, "report": False},
        "predict": {"model": source_model},
    }
    run_command = getattr(clms_monai, command)
    # A state that no seed gives, so that reseeding cannot restore it by coincidence.
    torch.rand(3)
    np.random.random(3)
    random.random()
    expected = capture_global_state()
    run_command(data=phantoms, site="site_b", output=tmp_path / "output", **options[command])
    actual = capture_global_state()
    # Libraries that are imported on first use create loggers of their own.
    actual["logger_levels"] = {name: actual["logger_levels"][name] for name in expected["logger_levels"]}
    assert actual == expected
