"""The Slicer plugin's call sequences never mix up two scans."""

import numpy as np
import pytest

from clms_monai.server import temporary_storage
from tests.io import factories
from tests.server.fakes import SlicerWindow, get_error_message, get_expected_mask, run_server, write_scan

pytest.importorskip("monailabel")

NAME = "3: t2_tse_tra"
MASK_A = get_expected_mask(10)
MASK_B = get_expected_mask(11)


@pytest.fixture(params=[True, False], ids=["plugin_0.8.5", "current_plugin"])
def window(server, request):
    """A window in which patient A has been segmented and submitted."""
    window = SlicerWindow(server, uses_sessions=request.param)
    window.load_volume(NAME, 10)
    window.press_run()
    window.press_submit(MASK_A)
    return window


def test_two_patients_with_one_name_get_their_own_masks_and_corrections(server, window):
    window.load_volume(NAME, 11)
    assert np.array_equal(window.press_run(), MASK_B)
    window.press_submit(MASK_B)
    assert server.read_corrections() == {NAME: MASK_A.tolist(), f"{NAME}-2": MASK_B.tolist()}


def test_run_after_a_rename_is_rejected_if_the_old_id_is_in_use(window):
    window.load_volume(NAME, 11)
    window.volume_name = "patient B"
    window.press_upload()
    assert "several scans" in get_error_message(window.press_run)


def test_submit_after_a_rename_keeps_the_other_correction(server, window):
    window.load_volume(NAME, 11)
    window.volume_name = "patient B"
    window.press_submit(MASK_B)
    assert server.read_corrections() == {NAME: MASK_A.tolist(), f"{NAME}-2": MASK_B.tolist()}


def test_run_after_a_rename_succeeds_if_the_old_id_is_unused(window):
    window.load_volume("new", 11)
    window.volume_name = "patient B"
    assert np.array_equal(window.press_run(), MASK_B)


def test_a_second_submit_replaces_the_correction_of_the_same_scan(server, window):
    window.press_submit(factories.create_box_mask())
    assert server.read_corrections() == {NAME: factories.create_box_mask().tolist()}


def test_a_second_window_does_not_change_the_scan_of_the_first(server, window):
    other_window = SlicerWindow(server)
    other_window.load_volume(NAME, 11, factories.OBLIQUE_AFFINE)
    other_window.press_run()
    assert "several scans" in get_error_message(window.press_run)
    window.press_submit(factories.create_box_mask())
    assert server.read_corrections() == {NAME: factories.create_box_mask().tolist()}


def test_clients_with_different_ids_are_independent(server, window):
    other_window = SlicerWindow(server, client_id="colleague")
    other_window.load_volume(NAME, 11)
    other_window.press_run()
    assert np.array_equal(window.press_run(), MASK_A)


def test_a_volume_with_the_name_of_a_study_is_not_that_study(server):
    window = SlicerWindow(server)
    window.load_volume("scan_0", 11)
    assert np.array_equal(window.press_run(), MASK_B)
    window.press_submit(MASK_B)
    assert list(server.read_corrections()) == ["scan_0-2"]


def test_a_study_under_another_name_is_recognised(server):
    window = SlicerWindow(server)
    window.load_volume(NAME, 1)
    window.press_submit(MASK_A)
    assert list(server.read_corrections()) == ["scan_1"]


def test_a_study_that_was_replaced_after_next_sample_is_rejected(server, studies_directory):
    window = SlicerWindow(server)
    window.press_next_sample()
    write_scan(studies_directory / f"{window.image_id}.nii.gz", 11)
    assert "no longer has the scan" in get_error_message(window.press_submit, MASK_A)


def test_a_restart_does_not_redirect_an_open_scene(studies_directory):
    with run_server(studies_directory) as server:
        window = SlicerWindow(server)
        window.load_volume(NAME, 10)
        window.press_submit(MASK_A)
        window.load_volume(NAME, 11)
        window.press_run()
    with run_server(studies_directory) as window.server:
        assert "no longer has the scan" in get_error_message(window.press_submit, MASK_B)
        assert window.server.read_corrections() == {NAME: MASK_A.tolist()}


def test_run_adds_no_study_and_leaves_no_scan(studies_directory):
    with run_server(studies_directory) as server:
        window = SlicerWindow(server)
        window.load_volume(NAME, 10)
        window.press_run()
        assert list(server.studies.cases) == ["scan_0", "scan_1"]
    assert [path.name for path in server.studies.run_directory.iterdir()] == ["clients.json"]


def test_an_expired_session_is_created_again(server, monkeypatch):
    monkeypatch.setattr(temporary_storage, "MAX_SCAN_COUNT", 1)
    window = SlicerWindow(server, uses_sessions=True)
    window.load_volume(NAME, 10)
    window.press_run()
    window.client.create_session(str(server.studies.cases["scan_0"].images[0]))
    assert np.array_equal(window.press_run(), MASK_A)
