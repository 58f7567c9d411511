"""The commands in two processes on loopback. tests/engine/test_distributed.py covers the averaging of gradients."""

import json
import os
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch

import clms_monai
from tests.interop import zoo
from tests.tiny_models import (
    ROOT,
    TINY_MODEL_OPTIONS,
    format_cli_arguments,
    read_file_contents,
    read_model_record,
    read_nifti_masks,
)

pytestmark = pytest.mark.slow
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
JOB_SCRIPT = """
import json, sys, clms_monai
clms_monai.join_processes()
for command, options in json.loads(sys.argv[1]):
    getattr(clms_monai, command)(**options)
clms_monai.leave_processes()
"""
ADAPTATION_NAMES = ["clms_plus", "judged", "clms", "fsm", "adabn", "clms_plus_3d"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_torchrun(*arguments):
    launch_options = ["--master_addr", "127.0.0.1", "--master_port", find_free_port(), "--nproc_per_node", 2]
    command = [sys.executable, "-m", "torch.distributed.run", *launch_options, *arguments]
    result = subprocess.run(list(map(str, command)), env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def start_training_processes(options, output):
    """Start both ranks without torchrun, which would terminate a surviving rank before it logs its error."""
    command = [sys.executable, "-m", "clms_monai", "train", *format_cli_arguments(options), "--output", output]
    environment = {**ENVIRONMENT, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port(), "WORLD_SIZE": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [subprocess.Popen(command, env={**environment, "RANK": rank, "LOCAL_RANK": rank}, **pipes) for rank in "01"]


def wait_for_main_log(processes):
    logs = [process.communicate(timeout=300)[0] for process in processes]
    return logs[0]


def load_flat_weights(model):
    return torch.cat([tensor.flatten().double() for tensor in torch.load(model / "models/model.pt").values()])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, phantoms, source_model):
    """The options of commands that one pair of processes has run, by name."""
    directory = tmp_path_factory.mktemp("jobs")
    target = {"model": source_model, "data": phantoms, "site": "site_b", "steps": 3, "report": False}
    model_with_generator = clms_monai.adapt(method="clms", output=directory / "generator", **target)
    model_3d = clms_monai.import_model(model=zoo.write_spleen_bundle(directory / "bundle"), output=directory / "3d")
    jobs = {
        "train": {
            **TINY_MODEL_OPTIONS,
            "data": phantoms,
            "site": "site_a",
            "recipe": "paper",
            "steps": 80,
            "batch_size": 7,
        },
        "clms_plus": {**target, "judge": False},
        "judged": {**target, "method": "tent", "judge": True, "judge_def#margin": -1},
        "clms": {**target, "method": "clms"},
        # FSM captures activations, and computes gradients of its own through the generator.
        "fsm": {**target, "method": "fsm", "model": model_with_generator, "steps": 1},
        "adabn": {**target, "method": "adabn", "steps": None},
        "clms_plus_3d": {**target, "model": model_3d, "data": zoo.write_scan(directory / "a.nii.gz"), "judge": False},
    }
    calls = []
    for name, options in jobs.items():
        options["output"] = directory / name
        calls.append(("train" if name == "train" else "adapt", options))
    run_torchrun("--no_python", sys.executable, "-c", JOB_SCRIPT, json.dumps(calls, default=str))
    return jobs


def test_two_processes_train_an_accurate_model(tmp_path, phantoms, jobs):
    options = {"data": phantoms, "site": "site_a"}
    predictions = clms_monai.predict(model=jobs["train"]["output"], output=tmp_path / "masks", **options)
    scores = clms_monai.evaluate(predictions=predictions, output=tmp_path / "scores", report=False, **options)
    assert scores["dice"].mean() > 0.8


@pytest.mark.parametrize("name", ADAPTATION_NAMES)
def test_two_processes_adapt_about_as_far_as_one(tmp_path, jobs, name):
    """Each process draws its own samples, so the two updates agree only in size."""
    options = jobs[name]
    single_process_model = clms_monai.adapt(**options | {"output": tmp_path / "model"})
    initial_weights = load_flat_weights(options["model"])
    expected_distance = (load_flat_weights(single_process_model) - initial_weights).norm()
    actual_distance = (load_flat_weights(options["output"]) - initial_weights).norm()
    assert 0.5 < actual_distance / expected_distance < 2
    assert "unadapted model was" not in read_model_record(options["output"])["sites"][-1]["outcome"]


def test_two_processes_leave_no_run_directory(jobs):
    assert not list(jobs["train"]["output"].parent.glob("*.run"))


def test_multi_gpu_config_splits_prediction_by_case(tmp_path, phantoms, adapted_model):
    configs = [str(ROOT / "bundles/clms_prostate/configs" / f"{prefix}inference.json") for prefix in ("", "multi_gpu_")]
    actual = tmp_path / "actual"
    options = ["--model", adapted_model, "--data", phantoms, "--output", actual]
    log = run_torchrun("-m", "monai.bundle", "run", "--config_file", configs, *options)
    assert log.count("Masks of 8 cases") == 1
    expected = clms_monai.predict(model=adapted_model, data=phantoms, output=tmp_path / "expected")
    assert read_file_contents(actual).keys() == read_file_contents(expected).keys()
    assert read_nifti_masks(actual) == read_nifti_masks(expected)
    pd.testing.assert_frame_equal(pd.read_csv(actual / "review.csv"), pd.read_csv(expected / "review.csv"), atol=1e-3)


def test_compare_splits_by_run(tmp_path, phantoms, source_model):
    options = {"model": source_model, "data": phantoms, "methods": "adabn,tent", "steps": 2, "report": False}
    run_torchrun("-m", "clms_monai", "compare", *format_cli_arguments(options), "--output", tmp_path)
    assert set(pd.read_csv(tmp_path / "table.csv")["method"]) == {"unadapted", "adabn", "tent"}


def test_job_fails_when_one_process_is_killed_and_resumes_exactly(tmp_path, phantoms):
    options = {
        **TINY_MODEL_OPTIONS,
        "data": phantoms,
        "steps": 15,
        "batch_size": 2,
        "training#runner#checkpoint_seconds": 0,
    }
    processes = start_training_processes(options, tmp_path / "killed")
    while not list((tmp_path / "killed.run").glob("checkpoint-*")) and processes[0].poll() is None:
        time.sleep(0.01)
    processes[1].kill()
    assert "error: Another process of this job has stopped" in wait_for_main_log(processes)
    assert processes[0].returncode == 1

    processes = start_training_processes(options, tmp_path / "killed")
    log = wait_for_main_log(processes)
    assert [process.returncode for process in processes] == [0, 0], log
    assert "Resuming from step" in log
    wait_for_main_log(start_training_processes(options, tmp_path / "expected"))
    assert read_file_contents(tmp_path / "killed") == read_file_contents(tmp_path / "expected")
