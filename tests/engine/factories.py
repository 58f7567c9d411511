import torch

from clms_monai import Method, Stage, Update
from clms_monai.engine.trainer import Trainer
from tests.methods.factories import CPU


def create_trainer(compute_loss, *, steps=3, chunk=None, handlers=()):
    """A trainer of one weight by SGD with rate 1, on the batch [1, 2, 3]."""
    method = Method()
    method.weight = torch.nn.Parameter(torch.zeros(()))
    update = Update(torch.optim.SGD([method.weight], lr=1), lambda batch: {"term": compute_loss(method.weight, batch)})
    stage = Stage("only", steps, lambda rng, step: {"values": torch.tensor([1.0, 2, 3])}, [update], chunk=chunk)
    return Trainer(method, [stage], device=CPU, seed=0, handlers=handlers)
