import pytest

from clms_monai.errors import InputError
from tests.io.discovery.factories import MANIFEST_TEXT, find_manifest_cases

VARIANTS = {
    "bom and crlf": MANIFEST_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": MANIFEST_TEXT.replace("\n", "\r"),
    "semicolons": MANIFEST_TEXT.replace(",", ";"),
    "sep line": "sep=;\n" + MANIFEST_TEXT.replace(",", ";"),
    "utf-16 tabs": MANIFEST_TEXT.replace(",", "\t").encode("utf-16"),
    "utf-16 without bom": MANIFEST_TEXT.encode("utf-16-le"),
    "spaces": MANIFEST_TEXT.replace(",", " , "),
    "header aliases": MANIFEST_TEXT.replace("case,site,split,image,label", "Case ID,SITE,Split,Image Path,Mask"),
    "empty rows and columns": "\n,,,\n" + MANIFEST_TEXT.replace("\n", ",,\n,,,,,,\n\n"),
    "title": "Images\nProstate study; 2024, second export\n\n" + MANIFEST_TEXT,
    "backslashes": MANIFEST_TEXT.replace("/", "\\"),
    "nul padding": MANIFEST_TEXT.replace("train", "train\0\0"),
    "quotes": MANIFEST_TEXT.replace("img/a.nii", '"""img/a.nii"""'),
    "split spellings": MANIFEST_TEXT.replace("train", "Training").replace("val", "VALIDATION"),
    "repeated header": MANIFEST_TEXT + MANIFEST_TEXT.splitlines()[0],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_formatting_variant_yields_the_same_cases(tmp_path, variant):
    assert find_manifest_cases(tmp_path, VARIANTS[variant]) == find_manifest_cases(tmp_path, MANIFEST_TEXT)


@pytest.mark.parametrize("site", ["São Paulo", "Уфа", "北京", "Zürich 👨‍💻 ✅"])
def test_utf8_text_is_preserved(tmp_path, site):
    (case,) = find_manifest_cases(tmp_path, f"site,image\n{site},a.nii")
    assert case.site == site


@pytest.mark.parametrize(("site", "encoding"), [("Уфа", "cp1251"), ("北京", "gbk"), ("Zürich", "cp1252")])
def test_legacy_code_page_is_refused(tmp_path, site, encoding):
    with pytest.raises(InputError, match="line 2: is not Unicode text. Save the file as UTF-8"):
        find_manifest_cases(tmp_path, f"site,image\n{site},a.nii".encode(encoding))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no 'image' column"),
        ("name,photo\na,b", "no 'image' column. Its first row is: name, photo"),
        ("case,image\na,b,c.nii", "row 2: has more cells"),
        ("image,Image\na,b", "2 columns named 'image'"),
        ('case,image\n"a,a.nii\nb,b.nii', "row 2"),
        ("image,mask,segmentation\na.png,fov.png,b.png", "several columns may hold the labels: mask, segmentation"),
    ],
)
def test_malformed_table_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        find_manifest_cases(tmp_path, content)
