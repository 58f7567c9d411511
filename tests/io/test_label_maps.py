import json

import pytest

from clms_monai.errors import InputError
from clms_monai.io.label_maps import IGNORE_LABEL, parse_label_map


@pytest.mark.parametrize("text", ["1:1,2:1", "1=1; 2=1", " 1 -> 1  2 -> 1 ", '{"1": 1, "2": 1}', {"1": "1", 2: 1.0}])
def test_spellings_are_equivalent(text):
    assert parse_label_map(text) == {1: 1, 2: 1}


def test_result_round_trips_through_json():
    stored = json.dumps(parse_label_map("1:2,Whole gland:1,(255,0,0):Ignore"))
    assert parse_label_map(json.loads(stored)) == {1: 2, "whole gland": 1, "#ff0000": IGNORE_LABEL}


@pytest.mark.parametrize("text", ["1,2", "1,2:1", "1:a", "1:1,1:2", "1:300", "1:", (1, 2)])
def test_malformed_map_is_rejected(text):
    with pytest.raises(InputError, match="label_map"):
        parse_label_map(text)
