import torch

from clms_monai.losses.feature_relation import FeatureRelationLoss


def test_terms_compare_the_feature_distances():
    features = torch.tensor([[0.0], [1], [4], [3]])
    assert FeatureRelationLoss()(*features) == [(4 - 16) ** 2, 1 + (9 - 4) ** 2]
