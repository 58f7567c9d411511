import pytest
import torch

from clms_monai.errors import InputError
from clms_monai.workflows.memory_advice import LOWER_BATCH_SIZE, translate_out_of_memory


@pytest.mark.parametrize(
    ("device", "remedies", "error", "expected"),
    [
        ("cuda", [LOWER_BATCH_SIZE], torch.cuda.OutOfMemoryError, "Lower batch_size, or set device=cpu."),
        ("cuda", [], torch.cuda.OutOfMemoryError, "Set device=cpu."),
        ("cuda", [], MemoryError, "Run with more free RAM."),
        ("cpu", [], RuntimeError("can't allocate memory"), "Run with more free RAM."),
    ],
)
def test_advice_matches_the_device_and_remedies(device, remedies, error, expected):
    with pytest.raises(InputError) as raised, translate_out_of_memory(torch.device(device), remedies):
        raise error
    assert str(raised.value) == f"Ran out of memory. {expected}"
