import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clms_monai.errors import InputError
from clms_monai.io.class_matching import ClassMatcher
from clms_monai.io.label_maps import IGNORE_LABEL, parse_label_map

CLASSES = ["whole_gland", "lesion"]


def match_segments(segments, classes=CLASSES, *, values=None, label_map=None, **options):
    matcher = ClassMatcher(classes=classes, label_map=parse_label_map(label_map), **options)
    return matcher.match_values("mask", list(segments) if values is None else values, segments)


@settings(derandomize=True, database=None, max_examples=30)
@given(st.lists(st.integers(1, 1000), min_size=2, max_size=2, unique=True))
def test_names_determine_classes_whatever_the_values(values):
    assert match_segments({values[0]: "whole_gland", values[1]: "lesion"}) == {values[0]: 1, values[1]: 2}


@pytest.mark.parametrize("name", ["Whole Gland", "WHOLE-GLAND", " wholegland "])
def test_case_and_separators_are_disregarded(name):
    assert match_segments({2: name}) == {2: 1}


@pytest.mark.parametrize(
    "segments",
    [
        {1: "prostate", 2: "tumour"},
        {1: "whole_gland", 2: "urethra"},
        {1: "lesion", 2: "Segment_2"},
        {1: "Segment_2", 2: "Segment_3"},
    ],
)
def test_ambiguous_segments_are_rejected_with_both_sets_of_names(segments):
    with pytest.raises(InputError, match=f"{segments[1]!r}, {segments[2]!r}; the classes are 'whole_gland', 'lesion'"):
        match_segments(segments)


def test_placeholder_segment_names_use_values():
    assert match_segments({1: "Segment_1", 2: "Segment_2"}) == {1: 1, 2: 2}


@pytest.mark.parametrize("classes", [2, None, ["class_1", "class_2"]])
def test_unnamed_classes_use_values(classes):
    assert match_segments({1: "lesion", 2: "gland"}, classes) == {1: 1, 2: 2}


def test_only_segment_is_the_only_class():
    assert match_segments({3: "Prostata"}, ["prostate"]) == {3: 1}


def test_other_segment_does_not_replace_an_empty_segment_of_the_class():
    with pytest.raises(InputError, match="no class matches the segment 'lesion'"):
        match_segments({1: "lesion", 2: "prostate"}, ["prostate"], values=[1])


def test_empty_unknown_segment_is_accepted():
    assert match_segments({1: "urethra", 2: "lesion"}, values=[2]) == {2: 2}


def test_reserved_names_are_not_classes():
    assert match_segments({1: "Background", 2: "ignore"}) == {1: 0, 2: IGNORE_LABEL}


@pytest.mark.parametrize("label_map", ["Peripheral_Zone:1,tumour:2", "2:1,1:2"])
def test_label_map_assigns_unknown_segments(label_map):
    assert match_segments({1: "tumour", 2: "peripheral zone"}, label_map=label_map) == {1: 2, 2: 1}


def test_numeric_label_map_may_not_contradict_a_name():
    with pytest.raises(InputError, match="'lesion' has the name of class 2"):
        match_segments({2: "lesion"}, label_map="2:1")


@pytest.mark.parametrize("last_value", [3, 4])
def test_class_values_and_class_indices_are_both_accepted(last_value):
    assert match_segments({}, 3, values=[1, 2, last_value], class_values=(1, 2, 4)) == {1: 1, 2: 2, last_value: 3}


@pytest.mark.parametrize(("class_values", "values"), [((1, 2, 4), [3, 4]), ((1, 3, 4), [2, 3])])
def test_mixed_numbering_is_rejected(class_values, values):
    with pytest.raises(InputError, match=f"has the value {values[0]},"):
        match_segments({}, 3, values=values, class_values=class_values)


def test_class_count_limit_reserves_the_ignore_label():
    with pytest.raises(InputError, match="limit is 254"):
        ClassMatcher(classes=255)
