import pytest

from clms_monai.comparison.sites import Site


@pytest.mark.parametrize(("with_labels", "expected"), [(False, ["a", "b"]), (True, ["a"])])
def test_adaptation_cases_include_unlabelled_cases_without_a_split(tmp_path, with_labels, expected):
    manifest_path = tmp_path / "manifest.csv"
    manifest_path.write_text("case,split,image,label\na,train,a.nii,a_label.nii\nb,,b.nii,\nc,test,c.nii,c_label.nii\n")
    site = Site(name="new", data=manifest_path, cases=[])
    assert [case.id for case in site.list_adaptation_cases(with_labels=with_labels)] == expected
