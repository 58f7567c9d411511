"""Two processes on loopback, each with its own part of a batch."""

import os
import subprocess
import sys

import pytest
import torch

import clms_monai
from clms_monai.engine.trainer import Trainer
from clms_monai.methods import METHODS
from clms_monai.runtime.distributed import get_rank
from clms_monai.runtime.hashing import hash_weights
from tests.methods.factories import CPU, METHODS_3D, prepare_run
from tests.tiny_models import ROOT

pytestmark = pytest.mark.slow
RUNS = [(name, 2) for name in METHODS if name != "tta"] + [(name, 3) for name in METHODS_3D]


def take_gradient_step():
    """Return the values that this process drew, and a weight after one step of SGD on their mean."""
    method = clms_monai.Method()
    method.weight = torch.nn.Parameter(torch.zeros(()))
    values = []

    def sample(rng, step):
        values.append(torch.rand(2, generator=rng))
        return {"values": values[-1]}

    optimizer = torch.optim.SGD([method.weight], lr=1)
    update = clms_monai.Update(optimizer, lambda batch: {"term": (method.weight * batch["values"]).mean()})
    Trainer(method, [clms_monai.Stage("only", 1, sample, [update])], device=CPU, seed=0, distributed=True).run()
    return {"values": values[0], "weight": method.weight.item()}


def run_process(output_directory):
    clms_monai.join_processes()
    results = {"gradient_step": take_gradient_step()}
    for name, spatial_dims in RUNS:
        network, trainer = prepare_run(name, 1, spatial_dims, distributed=True, batch_size=4)
        trainer.run()
        results[name, spatial_dims] = {
            "initial_hash": hash_weights(network),
            "final_hash": hash_weights(trainer.method.result().network),
            "batch_size": trainer.method.batch_size,
        }
    torch.save(results, f"{output_directory}/{get_rank()}.pt")
    clms_monai.leave_processes()


@pytest.fixture(scope="module")
def process_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("processes")
    launcher = ["-m", "torch.distributed.run", "--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0"]
    launcher += ["--local_addr=127.0.0.1", "--nproc_per_node=2"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launcher, "-m", "tests.engine.test_distributed", directory]
    completed = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert completed.returncode == 0, completed.stderr
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


def test_gradient_is_the_mean_over_the_processes_own_samples(process_results):
    first, second = (results["gradient_step"] for results in process_results)
    assert not torch.equal(first["values"], second["values"])
    expected_weight = -torch.cat([first["values"], second["values"]]).mean().item()
    assert first["weight"] == second["weight"] == pytest.approx(expected_weight)


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_processes_end_with_the_same_adapted_weights(process_results, run):
    first, second = (results[run] for results in process_results)
    assert first["final_hash"] == second["final_hash"] != first["initial_hash"]


def test_batch_is_divided_between_the_processes(process_results):
    assert process_results[0]["clms_plus", 2]["batch_size"] == 2


if __name__ == "__main__":
    run_process(sys.argv[1])
