import pytest
import torch


@pytest.fixture(params=["sigmoid", "softmax"])
def create_logits(request):
    """A function from rows of foreground probabilities to the logits (1, C, H, W) of each type of head."""

    def create(*rows):
        probabilities = torch.tensor(rows)[None, None]
        if request.param == "sigmoid":
            return probabilities.logit()
        return torch.cat([1 - probabilities, probabilities], dim=1).log()

    return create
