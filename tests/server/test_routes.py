"""Each endpoint, on a server with a thresholding model."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clms_monai.io import read_image, read_label
from clms_monai.server import adaptation
from clms_monai.server.middleware import MAX_UPLOAD_BYTES
from tests.io import factories
from tests.server.fakes import (
    SlicerWindow,
    get_error_message,
    get_expected_mask,
    wait_for_training,
    wait_until,
    write_scan,
)

SLEEP_PROGRAM = "import time; time.sleep(120)"


def start_training(server, monkeypatch, program):
    monkeypatch.setattr(adaptation, "ADAPT_COMMAND", (sys.executable, "-c", program))
    client = server.create_client()
    client.train_start("clms", {})
    return client


def test_info_lists_the_classes_and_tasks(server):
    info = server.create_client().info()
    assert info["labels"] == ["organ"]
    assert [list(info[key]) for key in ("models", "trainers", "strategies")] == [["clms"], ["clms"], ["review"]]


def test_next_sample_cycles_from_the_lowest_score(server):
    first, second = sorted(range(2), key=lambda seed: factories.create_noise(seed=seed).mean())
    case_ids = [server.create_client().next_sample("review", {})["id"] for _ in range(3)]
    assert case_ids == [f"scan_{first}", f"scan_{second}", f"scan_{first}"]


def test_the_download_has_the_announced_checksum(server):
    sample = server.create_client().next_sample("review", {})
    _, content = server.send_request("GET", f"/datastore/image?image={sample['id']}")
    assert sample["checksum"] == f"SHA256:{hashlib.sha256(content).hexdigest()}"


def test_infer_segments_an_attached_file(server, tmp_path):
    mask_path, _ = server.create_client().infer("clms", "scan_0", {}, file=str(write_scan(tmp_path / "a.nii.gz", 7)))
    assert np.array_equal(read_image(mask_path)[0], get_expected_mask(7))


def test_infer_ignores_settings(server):
    server.create_client().infer("clms", "scan_0", {"save_label": True, "label_tag": "final", "device": "cuda:7"})
    assert server.read_corrections() == {}


def test_a_submitted_label_can_be_downloaded(server):
    window = SlicerWindow(server)
    window.press_next_sample()
    window.press_submit(factories.create_box_mask())
    label = read_label(window.client.download_label(window.image_id, "final"))
    assert np.array_equal(label[0], factories.create_box_mask())


def test_train_receives_only_studies_and_corrections(server, monkeypatch):
    window = SlicerWindow(server)
    window.load_volume("only segmented", 10)
    window.press_run()
    window.load_volume("corrected", 11)
    window.press_submit(factories.create_box_mask())
    status = wait_for_training(start_training(server, monkeypatch, "pass"))
    assert status["status"] == "DONE"
    assert status["details"][0] == "Adapting on 3 scans, 1 of them with a corrected mask."


def test_train_status_follows_the_exit_code_and_not_the_log(server, monkeypatch):
    client = start_training(server, monkeypatch, "print('Up to 9 steps'); raise SystemExit(3)")
    assert wait_for_training(client)["status"] == "ERROR"
    assert client.info()["train_stats"]["clms"] == {"epoch": 0, "total_epochs": 1}


def test_train_is_rejected_during_training(server, monkeypatch):
    start_training(server, monkeypatch, SLEEP_PROGRAM)
    assert server.send_request("POST", "/train/clms")[0] == 429


def test_training_can_be_stopped(server, monkeypatch):
    client = start_training(server, monkeypatch, SLEEP_PROGRAM)
    assert client.train_stop()["status"] == "STOPPED"
    assert client.train_stop() is None


def test_concurrent_inference_during_training_returns_the_mask_of_each_scan(server, monkeypatch):
    def infer_mask(seed):
        mask_path, _ = server.create_client().infer("clms", f"scan_{seed}", {})
        return read_image(mask_path)[0].tolist()

    client = start_training(server, monkeypatch, SLEEP_PROGRAM)
    seeds = [0, 1] * 4
    with ThreadPoolExecutor(len(seeds)) as executor:
        masks = list(executor.map(infer_mask, seeds))
    assert masks == [get_expected_mask(seed).tolist() for seed in seeds]
    assert client.train_status()["status"] == "RUNNING"


def test_a_path_is_not_accepted_as_a_case_id(server, tmp_path):
    client = server.create_client()
    path = str(write_scan(tmp_path / "outside.nii.gz", 9))
    assert "no case" in get_error_message(client.infer, "clms", path, {})
    assert "no case" in get_error_message(client.download_label, path, "final")
    assert "no case" in get_error_message(client.save_label, path, path)
    assert "expired" in get_error_message(client.infer, "clms", "scan_0", {}, session_id=path)


def test_an_upload_with_a_detached_data_file_is_rejected(server, tmp_path):
    client = server.create_client()
    header = tmp_path / "header.nrrd"
    header.write_text("NRRD0004\ntype: uchar\ndimension: 3\nsizes: 4 4 4\nencoding: raw\ndata file: other.raw\n")
    assert "another file" in get_error_message(client.infer, "clms", "mine", {}, file=str(header))
    assert "another file" in get_error_message(client.create_session, str(header))
    assert "another file" in get_error_message(client.upload_image, str(header), "mine")
    assert "another file" in get_error_message(client.save_label, "scan_0", str(header))
    assert wait_until(lambda: len(list(server.studies.run_directory.glob("temporary/**/*"))) == 1)


@pytest.mark.parametrize(
    ("route", "headers", "expected_status"),
    [
        ("GET /info/", {"Host": "127.0.0.1.example.org"}, 403),
        ("GET /info/", {"Origin": "http://127.0.0.1:1"}, 403),
        ("GET /info/", {"Sec-Fetch-Site": "cross-site"}, 403),
        ("GET /info/", {"Host": "localhost:9000"}, 200),
        ("GET /logs/", {}, 404),
        ("GET /model/clms", {}, 404),
        ("DELETE /datastore/?id=scan_0", {}, 404),
        ("PUT /datastore/", {"Content-Length": str(MAX_UPLOAD_BYTES + 1)}, 413),
        ("PUT /session/", {"Transfer-Encoding": "chunked"}, 411),
    ],
)
def test_the_middleware_validates_route_and_headers(server, route, headers, expected_status):
    assert server.send_request(*route.split(), headers=headers)[0] == expected_status
