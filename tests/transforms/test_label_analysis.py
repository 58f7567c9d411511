import pytest
import torch

from clms_monai.transforms.label_analysis import analyse_labels
from clms_monai.transforms.postprocess import KeepMainComponentd


def create_label(*squares):
    """Each square is (value, first row, first column), with a side of 8 pixels."""
    label = torch.zeros(1, 48, 48, 2, dtype=torch.uint8)
    for value, row, column in squares:
        label[0, row : row + 8, column : column + 8] = value
    return label


@pytest.mark.parametrize(
    ("squares", "class_names", "asymmetric_axes", "connected_classes"),
    [
        ([(1, 20, 20)], ["gland"], set(), (1,)),
        ([(1, 20, 4), (1, 20, 36)], ["kidneys"], set(), ()),
        ([(1, 20, 4), (2, 20, 36)], ["a", "b"], {1}, (1, 2)),
        ([(1, 20, 4)], ["kidney"], {1}, (1,)),
        ([(1, 4, 20), (2, 36, 20)], ["a", "b"], {0}, (1, 2)),
        ([(1, 20, 20)], ["femurLeft"], {1}, (1,)),
        ([(1, 20, 4), (1, 20, 36), (2, 20, 20), (255, 0, 0)], ["kidneys", "bladder"], set(), (2,)),
    ],
)
def test_label_properties(squares, class_names, asymmetric_axes, connected_classes):
    properties = analyse_labels([create_label(*squares)] * 3, class_names)
    assert properties.asymmetric_axes == asymmetric_axes
    assert properties.connected_classes == connected_classes


def test_class_on_either_side_is_symmetric():
    labels = [create_label((1, 20, column)) for column in (4, 36, 4, 36)]
    assert analyse_labels(labels, ["lesion"]).asymmetric_axes == set()


def test_pair_in_a_moving_field_of_view_is_asymmetric():
    labels = [create_label((1, 20, column), (2, 20, column + 9)) for column in (0, 30, 0, 30)]
    assert analyse_labels(labels, ["a", "b"]).asymmetric_axes == {1}


def test_one_label_with_two_components_disables_the_filter():
    labels = [create_label((1, 20, 20))] * 9 + [create_label((1, 20, 20), (1, 0, 0))]
    assert analyse_labels(labels, ["lesion"]).connected_classes == ()


def test_component_filter_applies_only_to_the_given_classes():
    kidneys = [(1, 20, 4), (1, 20, 36)]
    label = create_label(*kidneys, (2, 20, 20))
    prediction = label.clone()
    prediction[0, 0, 0] = 2
    data = {"pred": prediction, "probabilities": torch.full((2, 48, 48, 2), 0.9)}
    assert torch.equal(KeepMainComponentd("pred", applied_labels=[2])(data)["pred"], label)
