"""`clms serve` in a subprocess, with a trained model."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest

import clms_monai
from clms_monai import InputError, read_image
from clms_monai.cli import main
from clms_monai.phantoms.pelvis import PHANTOMS
from clms_monai.server.main import validate_studies_directory
from tests.io import factories
from tests.server.fakes import Server, wait_for_training, wait_until
from tests.tiny_models import ROOT

# Records the network calls of the server and of its subprocesses.
_AUDIT_HOOK = """
import os, sys

def record_event(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        os.write(log, f"{event} {arguments}\\n".encode())

log = os.open(os.path.join(os.path.dirname(__file__), "events"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
sys.addaudithook(record_event)
"""


@contextmanager
def run_command(model, studies_directory, directory):
    (directory / "sitecustomize.py").write_text(_AUDIT_HOOK)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (directory / ".env").write_text(f"MONAI_LABEL_AUTH_ENABLE=true\nMONAI_LABEL_AUTH_REALM_URI=http://127.0.0.1:{port}")
    arguments = ["serve", f"--model={model}", f"--studies={studies_directory}", f"--port={port}"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(directory), str(ROOT)])}
    log_path = directory / "log"
    with log_path.open("w") as log:
        command = [sys.executable, "-m", "clms_monai", *arguments]
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        wait_until(lambda: "Serving" in log_path.read_text() or process.poll() is not None)
        assert process.poll() is None, log_path.read_text()
        yield Server(port, None, directory)
    finally:
        process.terminate()
        process.wait(60)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    for seed in range(3):
        phantom = PHANTOMS.generate_case(np.random.default_rng(seed), PHANTOMS.sites[0], (52, 46, 8))
        factories.write_nifti_file(directory / f"scan_{seed}.nii.gz", phantom.image, np.diag([-3.1, -3.5, 7, 1]))
    return directory


@pytest.fixture(scope="module")
def command_server(tmp_path_factory, source_model, scans):
    with run_command(source_model, scans, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.mark.slow
def test_the_mask_equals_that_of_predict(command_server, scans, tmp_path):
    mask_path, parameters = command_server.create_client().infer("clms", "scan_0", {})
    clms_monai.predict(model=parameters["folder"], data=scans / "scan_0.nii.gz", output=tmp_path)
    expected = np.asarray(nib.load(tmp_path / "scan_0.nii.gz").dataobj)
    assert expected.any()
    assert np.array_equal(read_image(mask_path)[0], expected)


@pytest.fixture(scope="module")
def adapted_session(tmp_path_factory, source_model, scans):
    """The responses of a server, now stopped, during and after an adaptation."""
    studies_directory = tmp_path_factory.mktemp("studies")
    for path in scans.glob("*.nii.gz"):
        shutil.copy(path, studies_directory)
    with run_command(source_model, studies_directory, tmp_path_factory.mktemp("server")) as server:
        client = server.create_client()
        before = client.infer("clms", "scan_0", {})
        client.save_label("scan_0", before[0])
        client.train_start("clms", {})
        during = client.infer("clms", "scan_0", {})
        status = wait_for_training(client, timeout_seconds=600)
        assert status["status"] == "DONE", status["details"]
        after = client.infer("clms", "scan_0", {})
    (model_path,) = studies_directory.glob("clms.run/models/*/1")
    return SimpleNamespace(
        studies=studies_directory,
        model_path=model_path,
        before=before,
        during=during,
        after=after,
        network_events=(server.client_directory / "events").read_text(),
    )


def assert_same_response(actual, expected):
    assert actual[1]["folder"] == expected[1]["folder"]
    assert np.array_equal(read_image(actual[0]), read_image(expected[0]))


@pytest.mark.slow
def test_inference_during_training_uses_the_previous_model(adapted_session):
    assert_same_response(adapted_session.during, adapted_session.before)


@pytest.mark.slow
def test_train_replaces_the_served_model(adapted_session):
    assert adapted_session.after[1]["folder"] == str(adapted_session.model_path)


@pytest.mark.slow
def test_a_restarted_server_uses_the_adapted_model(adapted_session, source_model, tmp_path):
    with run_command(source_model, adapted_session.studies, tmp_path) as server:
        assert_same_response(server.create_client().infer("clms", "scan_0", {}), adapted_session.after)
    assert str(adapted_session.model_path) in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_inference_and_training_make_no_outbound_connection(adapted_session):
    assert adapted_session.network_events == ""


@pytest.mark.slow
def test_a_second_server_for_the_same_studies_is_rejected(command_server, source_model, scans, tmp_path):
    with pytest.raises(AssertionError, match="another server is offering"), run_command(source_model, scans, tmp_path):
        pass


@pytest.mark.slow
def test_a_port_in_use_is_rejected(command_server, source_model, scans):
    with pytest.raises(InputError, match="Choose another port"):
        clms_monai.serve(model=source_model, studies=scans, port=command_server.port)


def test_a_missing_monai_label_is_reported_with_instructions(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "monailabel", None)
    assert main(["serve", "--model", "model", "--studies", "scans"]) == 1
    assert "make install-label" in capsys.readouterr().err


def test_studies_inside_a_model_directory_are_rejected(studies_directory):
    for name in ("plans.json", "dataset.json"):
        (studies_directory.parent / name).write_text("{}")
    with pytest.raises(InputError, match="is in the model directory"):
        validate_studies_directory(studies_directory)
