import pytest

from clms_monai.errors import InputError
from clms_monai.interop.nnunet.results import find_results_files, is_nnunet_results


def create_folds(directory, folds, name="checkpoint_final.pth"):
    for fold in folds:
        (directory / f"fold_{fold}").mkdir(parents=True, exist_ok=True)
        (directory / f"fold_{fold}" / name).touch()
    return directory


@pytest.fixture
def results(tmp_path):
    return create_folds(tmp_path / "Dataset001_Tiny" / "nnUNetTrainer__nnUNetPlans__2d", [0, 1, 2, "all"])


@pytest.mark.parametrize(
    ("relative_path", "folds", "expected"),
    [
        (".", None, ["0", "1", "2"]),
        ("..", None, ["0", "1", "2"]),
        ("../..", None, ["0", "1", "2"]),
        (".", ["2", "0"], ["0", "2"]),
        (".", ["all"], ["all"]),
        ("fold_1", None, ["1"]),
        ("fold_all/checkpoint_final.pth", None, ["all"]),
    ],
)
def test_folds_are_selected(results, relative_path, folds, expected):
    files = find_results_files((results / relative_path).resolve(), folds)
    assert files.directory == results
    assert files.checkpoints == {fold: results / f"fold_{fold}" / "checkpoint_final.pth" for fold in expected}


@pytest.mark.parametrize(
    ("relative_path", "folds", "message"),
    [(".", ["4"], "no checkpoint for fold 4"), (".", ["0", "0"], "more than once"), ("fold_1", ["0"], "fold 1 alone")],
)
def test_invalid_folds_are_rejected(results, relative_path, folds, message):
    with pytest.raises(InputError, match=message):
        find_results_files(results / relative_path, folds)


def test_several_configurations_are_ambiguous(results):
    create_folds(results.with_name("nnUNetTrainer__nnUNetPlans__3d_fullres"), [0])
    with pytest.raises(InputError, match="several nnU-Net models.*__2d, .*__3d_fullres"):
        find_results_files(results.parent)


def test_final_safetensors_checkpoint_is_preferred(tmp_path):
    for name in ("checkpoint_best.safetensors", "checkpoint_final.pth", "checkpoint_final.safetensors"):
        create_folds(tmp_path, ["all"], name)
    assert find_results_files(tmp_path).checkpoints["all"].name == "checkpoint_final.safetensors"


def test_latest_checkpoint_is_not_used_by_default(tmp_path):
    with pytest.raises(InputError, match="neither checkpoint_final nor checkpoint_best"):
        find_results_files(create_folds(tmp_path, [0], "checkpoint_latest.pth"))


def test_prediction_directory_is_not_a_model(tmp_path):
    (tmp_path / "plans.json").touch()
    assert not is_nnunet_results(tmp_path)
    assert not is_nnunet_results(tmp_path / "missing")
