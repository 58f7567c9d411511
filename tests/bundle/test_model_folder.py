"""Opening a damaged model directory."""

import pytest

from clms_monai import InputError, ModelFolder


@pytest.mark.parametrize(("content", "cause"), [("{", "is not valid JSON"), ("[]", "must hold a JSON object")])
def test_damaged_record_is_rejected_with_its_path(tmp_path, content, cause):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "model.json").write_text(content)
    with pytest.raises(InputError, match=f"model.json: {cause}.*Copy the model directory again"):
        ModelFolder(tmp_path)
