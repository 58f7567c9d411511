"""The options that every comparison needs."""

import pytest


@pytest.fixture(scope="session")
def model_and_data(source_model, phantoms):
    return {"model": source_model, "data": phantoms}


@pytest.fixture
def base_options(model_and_data, tmp_path):
    return {**model_and_data, "output": tmp_path / "out"}
