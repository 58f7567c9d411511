import copy

import pytest
import torch

from clms_monai.errors import NotApplicableError
from clms_monai.workflows.input_shapes import translate_unsupported_shapes


def test_rejected_input_shape_is_not_applicable():
    network = torch.nn.Conv2d(1, 1, 8)
    with pytest.raises(NotApplicableError, match="1 x 4 x 4"), translate_unsupported_shapes(network, "clms"):
        copy.deepcopy(network)(torch.zeros(2, 1, 4, 4))


@pytest.mark.parametrize("error_type", [RuntimeError, ValueError])
def test_other_errors_propagate_unchanged(error_type):
    network = torch.nn.Conv2d(1, 1, 8)
    with pytest.raises(error_type, match=r"^a bug$"), translate_unsupported_shapes(network, "clms"):
        network(torch.zeros(2, 1, 8, 8))
        raise error_type("a bug")
