"""A server on a free loopback port with a thresholding model, and a simulation of the Slicer plugin's calls."""

import socket
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pytest

from clms_monai.io import read_case, read_image, read_label, write_mask
from clms_monai.server.main import create_server
from clms_monai.server.studies import Studies
from tests.io import factories

THRESHOLD = 500


def write_scan(path, seed, affine=factories.AXIS_ALIGNED_AFFINE):
    return factories.write_nifti_file(path, factories.create_noise(seed=seed), affine)


def get_expected_mask(seed):
    return (factories.create_noise(seed=seed) > THRESHOLD).astype(np.uint8)


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def wait_for_training(client, timeout_seconds=120):
    wait_until(lambda: not client.train_status(check_if_running=True), timeout_seconds)
    return client.train_status()


class ThresholdModel:
    path = "model"

    def segment_case(self, case, mask_path=None):
        image = read_case(case)
        if mask_path:
            mask = image > THRESHOLD
            path = write_mask(mask, like=image, folder=mask_path.parent, case=case, classes=["organ"], format="nrrd")
            path.rename(mask_path)
        return {"quality": float(image.mean())}


def create_model_store(directory):
    return SimpleNamespace(
        current=ThresholdModel(),
        initial_path="model",
        device=None,
        directory=directory,
        pending_path=directory / "pending",
        promote_pending_model=lambda: "Accepted.",
    )


class Server:
    def __init__(self, port, studies, client_directory):
        self.port = port
        self.studies = studies
        self.client_directory = client_directory

    def create_client(self, client_id="user-xyz"):
        from monailabel.client import MONAILabelClient

        return MONAILabelClient(f"http://127.0.0.1:{self.port}", str(self.client_directory), client_id)

    def send_request(self, method, path, body=None, headers=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def read_corrections(self):
        paths = {case_id: self.studies.find_correction(case_id) for case_id in self.studies.cases}
        return {case_id: read_label(path)[0].tolist() for case_id, path in paths.items() if path}


@contextmanager
def run_server(studies_directory):
    studies = Studies(studies_directory, site=None, class_names=["organ"])
    studies.run_directory.mkdir(exist_ok=True)
    models = create_model_store(studies.run_directory / "models")
    with socket.create_server(("127.0.0.1", 0)) as listener, create_server(models, studies) as server:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Server(port, studies, studies_directory.parent)
        finally:
            server.should_exit = True
            thread.join()


class SlicerWindow:
    """The requests of the plugin's buttons. In 0.8.5 Run creates a session; later versions upload to the datastore."""

    def __init__(self, server, *, uses_sessions=False, client_id="user-xyz"):
        self.server = server
        self.uses_sessions = uses_sessions
        self.client_id = client_id

    @property
    def client(self):
        return self.server.create_client(self.client_id)

    def load_volume(self, name, seed, affine=factories.AXIS_ALIGNED_AFFINE):
        self.image_id = name  # a later rename changes only volume_name
        self.volume_name = name
        self.affine = affine
        self.volume_path = str(write_scan(self.server.client_directory / f"{uuid4().hex}.nii.gz", seed, affine))
        self.needs_upload = True
        self.session_id = None

    def press_next_sample(self):
        self.image_id = self.client.next_sample("review", {})["id"]
        self.affine = factories.AXIS_ALIGNED_AFFINE
        self.needs_upload = False
        return self.press_run()

    def press_upload(self):
        self.client.upload_image(self.volume_path, self.volume_name)
        self.needs_upload = False

    def press_run(self):
        if self.needs_upload and not self.uses_sessions:
            self.press_upload()
        if self.needs_upload and not (self.session_id and self.client.get_session(self.session_id)):
            self.session_id = self.client.create_session(self.volume_path)["session_id"]
        parameters = {"result_extension": ".nrrd", "result_dtype": "uint8"}
        session_id = self.session_id if self.needs_upload else None
        mask_path, _ = self.client.infer("clms", self.image_id, parameters, session_id=session_id)
        return read_image(mask_path).numpy()[0]

    def press_submit(self, mask, segment_names=("organ",)):
        if self.needs_upload:
            self.press_upload()
        path = factories.write_nifti_file(self.server.client_directory / "label.nii.gz", mask, self.affine)
        label_info = [{"name": name, "idx": index} for index, name in enumerate(segment_names, start=1)]
        return self.client.save_label(self.image_id, str(path), params={"label_info": label_info})


def get_error_message(function, *arguments, **options):
    from monailabel.client.client import MONAILabelClientException

    with pytest.raises(MONAILabelClientException) as error_info:
        function(*arguments, **options)
    assert error_info.value.msg.startswith("Status: 4")
    return error_info.value.msg
