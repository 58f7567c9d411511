"""Options are converted alike from command-line text and from Python values."""

from pathlib import Path

import pytest

from clms_monai.config.options import COMMAND_OPTIONS
from clms_monai.errors import InputError


@pytest.mark.parametrize(
    ("command", "name", "text", "expected"),
    [
        ("check", "classes", "3", 3),
        ("check", "classes", "gland, lesion", ["gland", "lesion"]),
        ("train", "steps", "5", 5),
        ("train", "pretrained", "False", False),
        ("train", "pretrained", "weights.pt", Path("weights.pt")),
        ("train", "site", "Z\udcc3\udcbcrich", "Zürich"),
        ("adapt", "priors", "1.5,2", [1.5, 2.0]),
        ("adapt", "judge", "no", False),
        ("evaluate", "predictions", "before,after", [Path("before"), Path("after")]),
        ("compare", "seeds", "0,1", [0, 1]),
    ],
)
def test_text_and_python_values_convert_alike(command, name, text, expected):
    options = COMMAND_OPTIONS[command]
    assert options.parse_value(name, text) == expected
    assert options.parse_value(name, expected) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [("steps", 0), ("steps", True), ("steps", 1.5), ("spatial_dims", 4), ("classes", "a,a"), ("classes", "$a")],
)
def test_invalid_value_names_its_option(name, value):
    with pytest.raises(InputError, match=f"^{name}: must be"):
        COMMAND_OPTIONS["train"].parse_value(name, value)


def test_unknown_option_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'site'"):
        COMMAND_OPTIONS["check"].parse({"data": "scans", "sites": "a"})
