"""The model that is served after a restart."""

import shutil

import pytest

from clms_monai.bundle.model_folder import ModelFolder
from clms_monai.server.model_store import ModelStore


@pytest.fixture
def open_store(source_model, tmp_path):
    return lambda site=None: ModelStore(ModelFolder(source_model), run_directory=tmp_path, site=site, device="cpu")


@pytest.fixture
def store(open_store, source_model):
    """A store with a pending model."""
    store = open_store()
    shutil.copytree(source_model, store.pending_path)
    return store


def test_promoted_model_is_served_after_a_restart(store, open_store):
    store.promote_pending_model()
    assert open_store().current.path == store.current.path == store.directory / "1"


def test_pending_model_is_not_served_after_a_restart(store, open_store, source_model):
    assert open_store().current.path == source_model


def test_promoted_model_is_not_served_for_another_site(store, open_store, source_model):
    store.promote_pending_model()
    assert open_store("other site").current.path == source_model
