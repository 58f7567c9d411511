import pytest
import torch

from clms_monai.acceleration import accelerate


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def compare_with_plain():
    """A function that asserts equal outputs and gradients, and returns the names of the accelerated operations."""

    def compare(network, x):
        x.requires_grad_()
        expected = network(x)
        with accelerate(network):
            actual = network(x)
        operations = set()
        nodes = [actual.grad_fn]
        for node in nodes:
            operations.add(node.name())
            nodes += [parent for parent, _ in node.next_functions if parent is not None and parent not in nodes]
        inputs = [x, *network.parameters()]
        grad_output = torch.randn_like(expected)
        results = [[y, *torch.autograd.grad(y, inputs, grad_output)] for y in (actual, expected)]
        for actual_tensor, expected_tensor in zip(*results, strict=True):
            assert (actual_tensor - expected_tensor).norm() <= 5e-5 * expected_tensor.norm()
        return " ".join(operations)

    return compare
