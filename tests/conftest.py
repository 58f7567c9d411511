"""Tiny phantom models, created once for the whole test session."""

import os

import pytest

import clms_monai
from clms_monai.phantoms.pelvis import PHANTOMS
from tests.tiny_models import TINY_MODEL_OPTIONS

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    return PHANTOMS.write(tmp_path_factory.mktemp("phantoms"), case_count=4, shape=(48, 48, 8))


@pytest.fixture(scope="session")
def source_model(tmp_path_factory, phantoms):
    output = tmp_path_factory.mktemp("source") / "model"
    return clms_monai.train(data=phantoms, site="site_a", output=output, recipe="paper", steps=80, **TINY_MODEL_OPTIONS)


@pytest.fixture(scope="session")
def adapted_model(tmp_path_factory, phantoms, source_model):
    output = tmp_path_factory.mktemp("adapted") / "model"
    return clms_monai.adapt(model=source_model, data=phantoms, site="site_b", output=output, steps=60)
