import pytest
import torch

from clms_monai import KeepMainComponentd, MostLikelyClassd


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ([0.9, 0, 0.9, 0.9, 0.9, 0, 0.9], [0, 0, 1, 1, 1, 0, 0]),
        ([0.99, 0, 0.6, 0.6, 0.6, 0, 0.9], [1, 0, 0, 0, 0, 0, 0]),
        ([0.1, 0.2], [0, 0]),
    ],
)
def test_only_the_component_with_the_most_evidence_is_kept(probabilities, expected):
    data = MostLikelyClassd("pred")({"pred": torch.tensor(probabilities).view(1, -1, 1, 1)})
    assert KeepMainComponentd("pred")(data)["pred"].flatten().tolist() == expected


def test_each_class_keeps_its_own_main_component():
    probabilities = torch.tensor([[0.9, 0.9, 0, 0, 0, 0.8], [0, 0, 0, 0.7, 0, 0]]).view(2, -1, 1, 1)
    data = KeepMainComponentd("pred")(MostLikelyClassd("pred")({"pred": probabilities}))
    assert data["pred"].flatten().tolist() == [1, 1, 0, 2, 0, 0]
