import pytest
import torch

from clms_monai.data.cache import TensorCache
from clms_monai.data.scan import to_slice_major


def test_tensor_within_the_limit_stays_in_memory(tmp_path):
    tensor = torch.rand(10)
    with TensorCache(tmp_path / "cache", memory_mb=1) as cache:
        assert cache.store_tensor(tensor) is tensor
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("dtype", [torch.half, torch.float32, torch.uint8, torch.bool])
def test_tensor_on_disk_keeps_its_values_and_memory_order(tmp_path, dtype):
    torch.manual_seed(0)
    tensors = [to_slice_major((3 * torch.rand(2, 5, 7, size)).floor().to(dtype)) for size in (3, 4)]
    with TensorCache(tmp_path, memory_mb=0) as cache:
        stored_tensors = [cache.store_tensor(tensor) for tensor in tensors]
        for stored, tensor in zip(stored_tensors, tensors, strict=True):
            assert stored.data_ptr() != tensor.data_ptr()
            assert stored.stride() == tensor.stride()
            assert torch.equal(stored, tensor)


def test_cache_file_has_no_name(tmp_path):
    with TensorCache(tmp_path, memory_mb=0) as cache:
        cache.store_tensor(torch.rand(10))
        assert list(tmp_path.iterdir()) == []


def test_tensors_span_several_segments(tmp_path, monkeypatch):
    monkeypatch.setattr("clms_monai.data.cache._SEGMENT_BYTES", 5000)
    tensors = [torch.rand(row_count, 3) for row_count in (7, 300, 9, 400, 3000, 5)]
    with TensorCache(tmp_path, memory_mb=0) as cache:
        stored_tensors = [cache.store_tensor(tensor) for tensor in tensors]
        assert all(map(torch.equal, stored_tensors, tensors, strict=True))
