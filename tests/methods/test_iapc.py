import pytest
import torch

from clms_monai.methods.iapc import compute_prototype_similarity

FEATURES = torch.tensor([[[[3.0]], [[4]]]])
MEMORY_FEATURES = torch.tensor([[[[2.0, 0, 0]], [[0, 1, 3]]]])
MEMORY_LOGITS = torch.tensor([[[[1.0, 0, 0]], [[0, 1, 1]], [[0, 0, 0]]]])


def test_similarity_is_the_cosine_with_each_class_mean():
    similarity, _ = compute_prototype_similarity(FEATURES, MEMORY_FEATURES, MEMORY_LOGITS)
    assert similarity.flatten().tolist() == pytest.approx([0.6, 0.8, 0], rel=1e-4, abs=1e-6)


def test_class_without_a_predicted_pixel_is_absent():
    _, is_present = compute_prototype_similarity(FEATURES, MEMORY_FEATURES, MEMORY_LOGITS)
    assert is_present.tolist() == [[True, True, False]]
