"""The timeout and the count limit of uploaded scans, which are also the sessions."""

import pytest

from clms_monai.server import temporary_storage
from tests.server.fakes import write_scan


@pytest.fixture
def storage(tmp_path):
    storage = temporary_storage.TemporaryStorage(tmp_path / "temporary")
    with storage.activate():
        yield storage


def add_scan(storage, seed):
    content_hash = storage.add_scan(write_scan(storage.create_path(".nii"), seed))
    return storage.find_scan(content_hash)


def test_scan_is_deleted_after_the_timeout(storage, monkeypatch):
    path = add_scan(storage, 0)
    storage.clean_up()
    assert path.exists()
    monkeypatch.setattr(temporary_storage, "SCAN_TIMEOUT_SECONDS", -1)
    storage.clean_up()
    assert not path.exists()


def test_ninth_scan_evicts_the_oldest(storage):
    paths = [add_scan(storage, seed) for seed in range(9)]
    assert [path.exists() for path in paths] == [False] + [True] * 8


def test_eviction_skips_a_recently_used_scan(storage):
    paths = [add_scan(storage, seed) for seed in range(8)]
    storage.find_scan(paths[0].stem)
    add_scan(storage, 8)
    assert [path.exists() for path in paths] == [True, False] + [True] * 6


def test_directory_is_deleted_on_exit(tmp_path):
    storage = temporary_storage.TemporaryStorage(tmp_path / "temporary")
    with storage.activate():
        add_scan(storage, 0)
    assert not storage.directory.exists()
