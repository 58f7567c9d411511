import errno

import numpy as np
import pytest
import torch
from monai.transforms import Compose
from torch import nn

from clms_monai import InputError
from clms_monai.runtime.devices import is_device_fault, is_out_of_memory, move_to_device, select_device


def mock_gpu(monkeypatch, capability, architectures):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)


@pytest.mark.parametrize("name", [None, "cuda", "cuda:0"])
def test_gpu_older_than_the_pytorch_build_is_rejected(monkeypatch, name):
    mock_gpu(monkeypatch, (7, 0), ["sm_100", "sm_75", "sm_90a", "compute_120"])
    with pytest.raises(InputError, match=r"too old.*capability 7\.0.*requires 7\.5"):
        select_device(name)


@pytest.mark.parametrize(
    ("capability", "architectures"), [((7, 5), ["sm_75"]), ((8, 9), ["sm_86"]), ((9, 0), ["gfx90a"])]
)
def test_supported_gpu_is_selected(monkeypatch, capability, architectures):
    mock_gpu(monkeypatch, capability, architectures)
    assert select_device() == torch.device("cuda")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:x", "cuda:01"])
def test_unknown_device_is_rejected(name):
    with pytest.raises(InputError, match="is unknown"):
        select_device(name)


@pytest.mark.parametrize(
    ("conv_class", "memory_format"), [(nn.Conv2d, torch.channels_last), (nn.Conv3d, torch.channels_last_3d)]
)
def test_convolution_weights_become_channels_last(conv_class, memory_format):
    conv = move_to_device(conv_class(2, 2, 3), torch.device("cpu"))
    assert conv.weight.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
        RuntimeError("Exception thrown in SimpleITK ImageFileReader_Execute: Failed to allocate memory for image."),
        RuntimeError("bad allocation"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
    ],
)
def test_allocation_errors_are_recognised(error):
    assert is_out_of_memory(error)


@pytest.mark.parametrize("library", [np, torch])
def test_failed_allocation_inside_a_monai_transform_is_recognised(library):
    with pytest.raises(RuntimeError) as raised:
        Compose([library.empty])(2**56)
    assert is_out_of_memory(raised.value)


@pytest.mark.parametrize("error", [torch.AcceleratorError(), torch.distributed.DistNetworkError()])
def test_device_faults_are_recognised_by_type(error):
    assert is_device_fault(error)


@pytest.mark.parametrize("error", [InputError("NCCL/ALLOC_FAILED.nii: no such file"), RuntimeError("size mismatch")])
def test_other_errors_are_not_device_faults(error):
    assert not is_device_fault(error)
