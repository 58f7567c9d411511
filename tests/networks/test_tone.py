import torch

from clms_monai import ToneTranslator


def test_each_channel_is_scaled_to_its_brightness():
    output = ToneTranslator(brightness=[0.2, 0.4])(torch.rand(1, 2, 20, 24) * 0.5)
    torch.testing.assert_close((output.mean((0, 2, 3)) + 1) / 2, torch.tensor([0.2, 0.4]), atol=1e-3, rtol=0)


def test_3d_batch_is_translated_slice_by_slice():
    translator = ToneTranslator(brightness=[0.3])
    images = torch.rand(2, 1, 20, 24, 3) * torch.tensor([0.1, 1, 2]) - 1
    expected = torch.stack([translator(image) for image in images.unbind(4)], dim=4)
    torch.testing.assert_close(translator(images), expected)
