"""`evaluate`, from directories of masks to tables and a report."""

import json
import math
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from clms_monai.errors import InputError
from clms_monai.evaluation import VolumeMetrics
from tests.evaluation.factories import (
    AFFINE,
    SPECIAL_CHARACTER_IDS,
    create_block_mask,
    run_evaluation,
    save_nifti,
    write_data,
    write_masks,
    write_study,
)


def read_file_states(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


def test_masks_of_another_tool_are_scored_in_world_space(tmp_path):
    write_data(tmp_path, {"a": create_block_mask(), "b": create_block_mask()})
    write_masks(tmp_path / "masks", {"a": create_block_mask(2)})
    mirrored = AFFINE @ [[-1, 0, 0, 23], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    save_nifti(tmp_path / "masks/b.nii", create_block_mask(value=255)[::-1], mirrored)
    run_evaluation(tmp_path, "masks")
    cases = pd.read_csv(tmp_path / "out/cases.csv")
    assert cases[["case", "class", "dice", "hd95_mm"]].values.tolist() == [
        ["a", "foreground", 0.75, 1],
        ["b", "foreground", 1, 0],
    ]
    assert cases["label_volume_ml"].tolist() == pytest.approx([0.288, 0.288])
    assert cases["aupr"].isna().all()
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"cases.csv", "summary.csv", "results.json", "tables.md", "tables.tex"}


def test_2d_images_are_measured_in_pixels(tmp_path):
    (tmp_path / "masks").mkdir()
    for name, mask in {
        "scan": create_block_mask(),
        "label": create_block_mask(),
        "masks/a": create_block_mask(2),
    }.items():
        Image.fromarray(mask[..., 2] * 255).save(tmp_path / f"{name}.png")
    (tmp_path / "manifest.csv").write_text("case,image,label\na,scan.png,label.png\n")
    cases = run_evaluation(tmp_path, "masks", report=True)
    assert cases[["dice", "hd95_px", "area_px"]].values.tolist() == [[0.75, 2, 48]]
    assert "asd_mm" not in cases
    assert 'class="mark' not in (tmp_path / "out/report.html").read_text()


def test_empty_masks_are_counted_and_logged(tmp_path, caplog):
    write_data(
        tmp_path,
        {
            "a": create_block_mask(),
            "b": create_block_mask(value=0),
            "c": create_block_mask(value=0),
            "d": create_block_mask(),
        },
    )
    write_masks(
        tmp_path / "masks",
        {
            "a": create_block_mask(value=0),
            "b": create_block_mask(),
            "c": create_block_mask(value=0),
            "d": create_block_mask(),
        },
    )
    with caplog.at_level("INFO"):
        cases = run_evaluation(tmp_path, "masks")
    assert cases["status"].tolist() == ["missed", "spurious", "both empty", "ok"]
    summary = pd.read_csv(tmp_path / "out/summary.csv", index_col="metric")
    assert summary.loc["dice", ["cases", "mean"]].tolist() == [4, 0.5]
    assert summary.loc["asd_mm", ["cases", "mean", "infinite", "undefined"]].tolist() == [4, math.inf, 2, 1]
    assert "misses foreground entirely in 1 case" in caplog.text
    stored = json.loads((tmp_path / "out/results.json").read_text())
    assert [row["asd_mm"] for row in stored["cases"]] == ["inf", "inf", None, 0]


def test_classes_map_and_probabilities_come_from_the_prediction_directory(tmp_path):
    write_data(tmp_path, {"a": create_block_mask() + create_block_mask(8, value=2)})
    write_masks(tmp_path / "masks", {"a": create_block_mask(8)}, classes=["zone"], label_map={"1": 0, "2": 1})
    save_nifti(tmp_path / "masks/probabilities/a.nii.gz", create_block_mask(8) * np.float32(0.3))
    assert run_evaluation(tmp_path, "masks")[["class", "dice", "aupr"]].values.tolist() == [["zone", 1, 1]]


@pytest.mark.parametrize(
    ("options", "expected_dice"),
    [
        ({"label_map": "1:1,2:1", "classes": "x"}, {"x": 1}),
        ({"label_map": "1:2,2:1", "classes": "x,y"}, {"x": 0, "y": 0}),
        ({"label_map": "1:2,2:1", "prediction_map": "1:2,2:1", "classes": "x,y"}, {"x": 1, "y": 1}),
    ],
)
def test_label_map_applies_to_masks_of_another_tool_only_if_it_merges(tmp_path, options, expected_dice):
    zones = create_block_mask() + create_block_mask(8, value=2)
    write_data(tmp_path, {"a": zones})
    write_masks(tmp_path / "masks", {"a": zones})
    assert run_evaluation(tmp_path, "masks", **options).set_index("class")["dice"].to_dict() == expected_dice


def test_slice_dice_follows_the_plane_of_acquisition(tmp_path):
    label, prediction = create_block_mask(), create_block_mask()
    prediction[..., 1] = 0
    slice_axis_first = AFFINE[:, [2, 0, 1, 3]]
    for name, mask in {"scan": label, "masks/a": prediction}.items():
        save_nifti(tmp_path / f"{name}.nii.gz", mask.transpose(2, 0, 1), slice_axis_first)
    (tmp_path / "manifest.csv").write_text("case,image,label\na,scan.nii.gz,scan.nii.gz\n")
    assert run_evaluation(tmp_path, "masks")["slice_dice_2d"].tolist() == [0.75]


def test_forgetting_is_reported_for_each_site(tmp_path):
    write_data(tmp_path, {"a": create_block_mask(), "b": create_block_mask()}, site=["home", "away"])
    write_masks(
        tmp_path / "source/masks", {"a": create_block_mask(), "b": create_block_mask(4)}, classes=["x"], sites=["home"]
    )
    write_masks(
        tmp_path / "adapted/masks",
        {"a": create_block_mask(1), "b": create_block_mask()},
        classes=["x"],
        sites=["home", "away"],
    )
    run_evaluation(tmp_path, "source/masks", "adapted/masks", report=True)
    assert "| home | 1.000 | 0.875 (−0.125) |" in (tmp_path / "out/tables.md").read_text(encoding="utf-8")
    assert set(pd.read_csv(tmp_path / "out/summary.csv")["site"]) == {"all sites", "home", "away"}
    assert set(pd.read_csv(tmp_path / "out/forgetting.csv")["model"]) == {"source", "adapted"}
    assert (tmp_path / "out/figures/forgetting.pdf").read_bytes().startswith(b"%PDF")


def test_repeated_run_changes_nothing(tmp_path):
    write_study(tmp_path)
    expected_cases = run_evaluation(tmp_path, "before", "after")
    written = read_file_states(tmp_path / "out")
    pd.testing.assert_frame_equal(run_evaluation(tmp_path, "before", "after"), expected_cases)
    assert read_file_states(tmp_path / "out") == written


def test_other_results_are_not_overwritten(tmp_path):
    write_study(tmp_path)
    run_evaluation(tmp_path, "before", "after")
    written = read_file_states(tmp_path / "out")
    with pytest.raises(InputError, match="other models"):
        run_evaluation(tmp_path, "after")
    with pytest.raises(InputError, match="other metrics"):
        run_evaluation(tmp_path, "before", "after", metrics=VolumeMetrics(percentile=90))
    write_masks(tmp_path / "after", {"007": create_block_mask(7)})
    with pytest.raises(InputError, match="cases.csv: already holds other results"):
        run_evaluation(tmp_path, "before", "after")
    assert read_file_states(tmp_path / "out") == written


@pytest.mark.slow
def test_report_is_added_to_tables_and_repeats_exactly_in_another_process(tmp_path):
    write_study(tmp_path)
    run_evaluation(tmp_path, "before", "after")
    run_evaluation(tmp_path, "before", "after", report=True)
    written = read_file_states(tmp_path / "out")
    assert tmp_path / "out/report.html" in written
    call = "Evaluation(predictions='before,after', data='manifest.csv', output='out', device='cpu').run()"
    code = f"from clms_monai import Evaluation; {call}"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert read_file_states(tmp_path / "out") == written


def test_special_characters_in_names_are_escaped(tmp_path):
    write_study(tmp_path)
    run_evaluation(tmp_path, "after", names=["@a|b"], classes=["R&D #1"])
    cases = pd.read_csv(tmp_path / "out/cases.csv", dtype=str)
    assert cases["case"].tolist() == [f"'{name}" if name == "=1+1" else name for name in SPECIAL_CHARACTER_IDS]
    assert set(cases["model"]) == {"'@a|b"}
    assert [
        row["case"] for row in json.loads((tmp_path / "out/results.json").read_text())["cases"]
    ] == SPECIAL_CHARACTER_IDS
    latex, markdown = ((tmp_path / "out" / name).read_text(encoding="utf-8") for name in ("tables.tex", "tables.md"))
    for text in (r"a\_b\% &", r"\textless{}b\textgreater{}x", "{}[1] &", r"@a\textbar{}b"):
        assert text in latex
    for text in (r"| \<b\>x\</b\> |", r"| a\_b% |", r"| @a\|b |"):
        assert text in markdown


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    write_study(tmp_path, [*SPECIAL_CHARACTER_IDS, "*{^~}\\", *map(str, range(40))])
    run_evaluation(tmp_path, "before", "after", names=["R&D #1", "50%_b"])
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{tables}\end{document}"
    (tmp_path / "out/paper.tex").write_text(document)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path / "out", check=True, stdin=subprocess.DEVNULL)


def test_tables_of_another_tools_masks_decode_no_scan(tmp_path):
    write_study(tmp_path, ["a"])
    scan = tmp_path / "images/0.nii.gz"
    scan.write_bytes(scan.read_bytes()[:-2000])
    assert run_evaluation(tmp_path, "after")["dice"].tolist() == [1]


@pytest.mark.slow
def test_import_does_not_load_matplotlib_code():
    code = "import sys, clms_monai.evaluation; sys.exit('clms_monai.reporting.plotting' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("label", "masks", "options", "cause"),
    [
        (create_block_mask(), {"other": create_block_mask()}, {}, "no prediction for 1 of 1 cases: a"),
        (create_block_mask(), {"a": create_block_mask()[:20]}, {}, "a.nii.gz.*shapes differ"),
        (create_block_mask(), {"a": create_block_mask(value=2)}, {}, "value 2.*prediction_map"),
        (create_block_mask() + create_block_mask(8, value=7), {"a": create_block_mask()}, {}, "values 1, 7"),
        (create_block_mask(), {"a": create_block_mask()}, {"names": "x,y"}, "names"),
        (create_block_mask(), {"a": create_block_mask()}, {"classes": "x,x"}, "classes"),
        (create_block_mask(), {"a": create_block_mask()}, {"plane": "oblique"}, "axial"),
        (create_block_mask(), {"a": create_block_mask()}, {"device": "cuda:99"}, "cuda:99"),
    ],
)
def test_invalid_input_is_rejected_before_any_output(tmp_path, label, masks, options, cause):
    write_data(tmp_path, {"a": label})
    write_masks(tmp_path / "masks", masks)
    with pytest.raises(InputError, match=cause):
        run_evaluation(tmp_path, "masks", **options)
    assert not (tmp_path / "out").exists()


def test_models_with_different_classes_are_rejected(tmp_path):
    write_data(tmp_path, {"0": create_block_mask()})
    write_masks(tmp_path / "a", {"0": create_block_mask()}, classes=["polyp"])
    write_masks(tmp_path / "b", {"0": create_block_mask()}, classes=["prostate"])
    with pytest.raises(InputError, match="disagree about classes"):
        run_evaluation(tmp_path, "a", "b")


def test_unlabelled_data_is_rejected(tmp_path):
    write_data(tmp_path, {"0": create_block_mask()})
    write_masks(tmp_path / "a", {"0": create_block_mask()}, classes=["polyp"])
    (tmp_path / "manifest.csv").write_text("case,image\n0,images/0.nii.gz\n")
    with pytest.raises(InputError, match="no label"):
        run_evaluation(tmp_path, "a")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_gives_the_same_table(tmp_path):
    write_study(tmp_path)
    on_gpu = run_evaluation(tmp_path, "before", "after", device="cuda", output=tmp_path / "gpu")
    pd.testing.assert_frame_equal(on_gpu, run_evaluation(tmp_path, "before", "after"))
