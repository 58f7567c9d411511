import hashlib

import torch

from clms_monai.runtime.hashing import compute_fingerprint


def test_fingerprint_covers_settings_shape_and_bytes():
    tensor = torch.tensor([[1, 2]], dtype=torch.uint8)
    expected = hashlib.sha256(b'{"a": 1}(1, 2)\x01\x02').hexdigest()[:24]
    assert compute_fingerprint({"a": 1}, [tensor, None]) == expected


def test_fingerprint_is_independent_of_memory_format():
    tensor = torch.arange(24.0).reshape(1, 2, 3, 4)
    channels_last = tensor.contiguous(memory_format=torch.channels_last)
    assert compute_fingerprint(None, [channels_last]) == compute_fingerprint(None, [tensor])


def test_fingerprint_accepts_a_scalar_parameter():
    assert compute_fingerprint(0, [torch.nn.Parameter(torch.ones(()))]) == compute_fingerprint(0, [torch.ones(())])
