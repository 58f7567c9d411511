"""Records and configs of earlier formats are upgraded when they are opened."""

import pytest

from clms_monai import InputError, ModelFolder
from tests.bundle.stored import read_description, rebuild_model


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("format_1", ("sigmoid", None, None)),
        ("format_3_imported_softmax", ("softmax", None, None)),
        ("format_3_imported_sigmoid", ("sigmoid", None, None)),
        # `regions` would change the probabilities that the release computed.
        ("format_3_imported_regions", ("sigmoid", [1, 2, 4], None)),
    ],
)
def test_label_encoding_is_derived(tmp_path, name, expected):
    record = ModelFolder(rebuild_model(read_description(name), tmp_path)).record
    assert (record["activation"], record["class_values"], record["region_order"]) == expected


def test_stored_itk_reader_needs_no_itk(tmp_path):
    description = read_description("format_3_imported_softmax")
    loader = description["configs"]["configs/inference.json"]["theirs"]["preprocessing"]["transforms"][0]
    loader |= {"reader": "ITKReader", "reverse_indexing": True}
    components = ModelFolder(rebuild_model(description, tmp_path)).build_components()
    assert components.preprocessing.layout.reverses_axes


def test_invalid_record_names_the_field(tmp_path):
    description = read_description("format_3")
    del description["configs"]["configs/model.json"]["sites"][1]["members"]
    with pytest.raises(InputError, match=r"model\.json: is not valid\. sites\.1\.members: Field required"):
        ModelFolder(rebuild_model(description, tmp_path))
