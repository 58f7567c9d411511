"""Generated inputs for the discovery tests."""

from clms_monai.io import find_cases

MANIFEST_TEXT = """\
case,site,split,image,label
007,Zürich,train,img/a.nii,seg/a.nii
7,Zürich,test,img/b.nii,
NA,ucl,val,img/c.nii,
"""


def create_empty_files(root, *names):
    """Create empty files, which suffice because discovery reads only the names of non-DICOM files."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def find_labels_by_id(root, **options):
    return {case.id: case.label and case.label.relative_to(root).as_posix() for case in find_cases(root, **options)}


def find_manifest_cases(directory, content, name="cases.csv", **options):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return find_cases(directory / name, **options)
