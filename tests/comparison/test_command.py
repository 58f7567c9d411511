"""`compare`, with the real `adapt` and `predict`."""

import json
import shutil
import subprocess
import sys
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import clms_monai
from clms_monai import InputError
from clms_monai.cli import main
from tests.comparison.factories import create_entry, get_file_signatures
from tests.tiny_models import ROOT, TINY_MODEL_OPTIONS, format_cli_arguments, write_edited_manifest

METHODS = ["supervised", create_entry("NoopMethod")]


@pytest.fixture(scope="module")
def finished_comparison(model_and_data, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished") / "out"
    table = clms_monai.compare(**model_and_data, output=output, methods=METHODS, steps=1, report=False)
    return SimpleNamespace(output=output, table=table)


@pytest.fixture
def rerun_options(finished_comparison, base_options):
    """The options of a copy of the finished comparison, in another directory."""
    shutil.copytree(finished_comparison.output, base_options["output"])
    return {**base_options, "methods": METHODS, "steps": 1, "report": False}


def assert_rerun_is_refused(options, message):
    signatures = get_file_signatures(options["output"])
    with pytest.raises(InputError, match=message):
        clms_monai.compare(**options)
    assert get_file_signatures(options["output"]) == signatures


def test_table_has_a_row_for_each_split_and_method(finished_comparison):
    assert finished_comparison.table[["split", "method", "cases"]].to_numpy().tolist() == [
        ["all", "unadapted", 4],
        ["all", "noop", 4],
        ["test", "unadapted", 1],
        ["test", "supervised", 1],
        ["test", "noop", 1],
    ]


def test_every_row_has_a_source_dice(finished_comparison):
    assert finished_comparison.table["source_dice"].notna().all()


def test_only_adapted_rows_have_a_duration(finished_comparison):
    assert (finished_comparison.table["minutes"] > 0).tolist() == [False, True, False, True, True]


def test_dice_equals_that_of_evaluate(finished_comparison, phantoms, tmp_path):
    mask_directory = finished_comparison.output / "runs/site_b/noop/seed_0/target_masks/site_b"
    scores = clms_monai.evaluate(
        predictions=mask_directory, data=phantoms, site="site_b", output=tmp_path, report=False
    )
    assert scores["dice"].mean() > 0
    assert pd.read_csv(finished_comparison.output / "table.csv")["dice"][1] == pytest.approx(scores["dice"].mean())


def test_only_scored_cases_are_predicted(finished_comparison):
    target_mask_count = 4 + 4 + 1
    source_mask_count = 3
    assert len(list(finished_comparison.output.rglob("*.nii.gz"))) == target_mask_count + source_mask_count


def test_report_can_be_disabled(finished_comparison):
    assert not list(finished_comparison.output.rglob("*.html"))


def test_rerun_changes_no_file(rerun_options):
    signatures = get_file_signatures(rerun_options["output"])
    clms_monai.compare(**rerun_options)
    assert get_file_signatures(rerun_options["output"]) == signatures


def test_new_seed_executes_only_its_own_run(rerun_options, capsys):
    output = rerun_options["output"]
    run_signatures = {path: value for path, value in get_file_signatures(output).items() if path.parent != output}
    assert main(["compare", *format_cli_arguments(rerun_options | {"methods": "supervised", "seeds": "0,1"})]) == 0
    stdout = capsys.readouterr().out
    assert "Runs to execute: 1 of 4." in stdout
    assert "target labels" in stdout
    assert run_signatures.items() <= get_file_signatures(output).items()


def test_rerun_with_other_settings_is_refused(rerun_options):
    assert_rerun_is_refused(rerun_options | {"steps": 2}, "supervised/seed_0: holds a run that differs in its settings")


def test_rerun_with_another_method_under_the_same_name_is_refused(rerun_options):
    methods = [create_entry("LabelMethod") | {"name": "noop"}]
    assert_rerun_is_refused(rerun_options | {"methods": methods}, "differs in its method")


@pytest.mark.parametrize("column", ["image", "label"])
def test_rerun_with_other_data_is_refused(rerun_options, tmp_path, column):
    def replace_target_file(table):
        table.loc[4, column] = table.loc[0, column]
        return table

    manifest = write_edited_manifest(rerun_options["data"], tmp_path / "cases.csv", replace_target_file)
    assert_rerun_is_refused(rerun_options | {"data": manifest}, "differs in its target cases")


def test_rerun_with_another_model_is_refused(rerun_options):
    model = rerun_options["output"] / "runs/site_b/noop/seed_0/model"
    assert_rerun_is_refused(rerun_options | {"model": model, "sites": "site_b"}, "from another model")


def test_source_scores_can_be_added_later(rerun_options, phantoms, tmp_path):
    target_manifest = write_edited_manifest(
        phantoms, tmp_path / "target.csv", lambda table: table[table["site"] == "site_b"]
    )
    options = rerun_options | {"data": target_manifest}
    for path in options["output"].rglob("source.json"):
        path.unlink()
    assert clms_monai.compare(**options)["source_dice"].isna().all()
    assert clms_monai.compare(**options, source_data=phantoms)["source_dice"].notna().all()


def test_unsuccessful_runs_do_not_stop_the_others(rerun_options):
    methods = [create_entry(name) for name in ("FailingMethod", "InapplicableMethod", "DivergingMethod", "NoopMethod")]
    with pytest.raises(InputError, match="1 of 6 runs failed.*\n- failing at site_b, seed 0: KeyError: 'a bug'"):
        clms_monai.compare(**rerun_options | {"methods": methods})
    statuses = pd.read_csv(rerun_options["output"] / "runs.csv")["status"].tolist()
    assert statuses == ["failed", "not applicable", "diverged", "done"]
    assert "Traceback" in (rerun_options["output"] / "runs/site_b/failing/seed_0/error.txt").read_text()


def test_inapplicable_method_gets_a_note_and_raises_no_error(rerun_options):
    methods = [create_entry("InapplicableMethod"), create_entry("DivergingMethod")]
    table = clms_monai.compare(**rerun_options | {"methods": methods})
    assert table["note"][1] == "not applicable: It needs <b>batch norm</b>."


@pytest.fixture(scope="module")
def built_in_comparison(model_and_data, tmp_path_factory):
    """A comparison of built-in methods that need parts, source data and tags."""
    methods = ["clms_plus", "tta", {"name": "second tta", "method": "tta"}, "adaptsegnet", "adami"]
    output = tmp_path_factory.mktemp("built_in") / "out"
    options = model_and_data | {"output": output, "methods": methods, "steps": 1, "batch_size": 2, "derive_tags": True}
    return SimpleNamespace(options=options, output=output, table=clms_monai.compare(**options))


@pytest.mark.slow
def test_built_in_methods_are_scored_with_their_supervision(built_in_comparison):
    table = built_in_comparison.table
    test_rows = table[table["split"] == "test"]
    assert dict(zip(test_rows["method"], test_rows["supervision"], strict=True)) == {
        "unadapted": "none",
        "clms_plus": "none",
        "tta": "parts from the source",
        "second tta": "parts from the source",
        "adaptsegnet": "source data",
        "adami": "target tags, size prior",
    }
    assert test_rows["dice"].notna().all()
    assert set(table["against"].dropna()) == {"clms_plus"}


@pytest.mark.slow
def test_entries_share_one_equipped_model(built_in_comparison):
    assert len(list(built_in_comparison.output.glob("equipped/*/configs"))) == 1


@pytest.mark.slow
def test_rerun_changes_neither_the_report_nor_the_equipped_model(built_in_comparison):
    signatures = get_file_signatures(built_in_comparison.output)
    assert built_in_comparison.output / "report.html" in signatures
    clms_monai.compare(**built_in_comparison.options)
    assert get_file_signatures(built_in_comparison.output) == signatures


def read_until_first_adaptation(process):
    """Return the log lines of the runs that `process` starts, up to its first adaptation."""
    run_lines = []
    for line in process.stdout:
        if line.startswith("Running"):
            run_lines.append(line)
            if "seed" in line:
                return run_lines
    pytest.fail("The process started no adaptation.")


@pytest.mark.slow
def test_second_process_repeats_only_the_run_of_a_killed_process(base_options, tmp_path):
    path = tmp_path / "experiment.json"
    path.write_text(json.dumps({**base_options, "methods": METHODS, "steps": 2, "seeds": [0, 1]}, default=str))
    arguments = format_cli_arguments({"experiment": path, "output": base_options["output"]})
    command = [sys.executable, "-u", "-m", "clms_monai", "compare", *arguments]
    first, second = (subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in range(2))
    try:
        *finished_lines, killed_line = read_until_first_adaptation(first)
        first.kill()
        second_stdout = second.communicate(timeout=300)[0]
    finally:
        for process in (first, second):
            process.kill()
            process.wait()
    assert second.returncode == 0
    assert killed_line in second_stdout
    assert not any(line in second_stdout for line in finished_lines)
    assert pd.read_csv(base_options["output"] / "runs.csv")["status"].tolist() == ["done"] * 4


def write_rgb_dataset(directory, site_names):
    """Write four RGB images with two classes for each site, and return their manifest."""
    rng = np.random.default_rng(0)
    label = np.zeros((48, 48), np.uint8)
    label[8:20, 8:40] = 1
    label[28:40, 8:40] = 2
    rows = []
    for index, (site, split) in enumerate(product(site_names, ["train", "test"] * 2)):
        image = rng.integers(60, size=(48, 48, 3)) + 80 * label[..., None]
        Image.fromarray(image.astype(np.uint8)).save(directory / f"image{index}.png")
        Image.fromarray(label).save(directory / f"label{index}.png")
        rows.append({"site": site, "split": split, "image": f"image{index}.png", "label": f"label{index}.png"})
    pd.DataFrame(rows).to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


@pytest.fixture(scope="module")
def rgb_comparison(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rgb")
    manifest = write_rgb_dataset(directory, ["home", "=a/b"])
    training_options = TINY_MODEL_OPTIONS | {"task": "polyp", "classes": "upper,lower", "steps": 2}
    model = clms_monai.train(data=manifest, site="home", output=directory / "model", **training_options)
    table = clms_monai.compare(model=model, data=manifest, output=directory / "out", methods="adabn,tta", steps=1)
    return SimpleNamespace(output=directory / "out", table=table)


@pytest.mark.slow
def test_site_name_is_escaped_only_in_the_csv_file(rgb_comparison):
    assert set(rgb_comparison.table["site"]) == {"=a/b"}
    assert set(pd.read_csv(rgb_comparison.output / "table.csv")["site"]) == {"'=a/b"}


@pytest.mark.slow
def test_2d_images_are_scored_by_class_and_in_pixels(rgb_comparison):
    table = rgb_comparison.table
    assert table["class"].unique().tolist() == ["upper", "lower", "mean of classes"]
    assert table.loc[table["method"] == "adabn", ["dice", "asd_px", "source_dice"]].notna().all(axis=None)


@pytest.mark.slow
def test_tta_is_not_applicable_to_2d_images(rgb_comparison):
    table = rgb_comparison.table
    assert table.loc[table["method"] == "tta", "note"].str.startswith("not applicable").all()
