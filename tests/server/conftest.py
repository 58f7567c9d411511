"""A server with two studies."""

import pytest

from tests.io.factories import create_box_mask, write_nifti_file
from tests.server.fakes import run_server, write_scan


@pytest.fixture
def studies_directory(tmp_path):
    for seed in range(2):
        write_scan(tmp_path / "studies" / f"scan_{seed}.nii.gz", seed)
    return tmp_path / "studies"


@pytest.fixture
def mask_path(tmp_path):
    return write_nifti_file(tmp_path / "mask.nii.gz", create_box_mask())


@pytest.fixture
def server(studies_directory):
    pytest.importorskip("monailabel")
    with run_server(studies_directory) as server:
        yield server
