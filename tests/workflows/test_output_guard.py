import pytest

from clms_monai.errors import InputError
from clms_monai.workflows.output_guard import (
    claim_directory,
    lock_model_output,
    stage_files,
    validate_output_directory,
    validate_output_file,
)


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def read_visible_files(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*")}


def stage(output, files, **options):
    with stage_files(output, **options) as staging_directory:
        write_files(staging_directory, files)


@pytest.fixture
def model_directory(tmp_path):
    return write_files(tmp_path / "model", {"configs/model.json": "{}"})


@pytest.mark.parametrize(
    "names",
    [
        ["configs/model.json"],
        [".unfinished"],
        ["configs/metadata.json", "models/model.pt"],
        ["plans.json", "dataset.json"],
        ["model.ts", "model.onnx"],
    ],
)
@pytest.mark.parametrize("relative_path", [".", "masks", "docs/a/b"])
def test_output_in_any_model_directory_is_rejected(tmp_path, names, relative_path):
    model = write_files(tmp_path / "model", dict.fromkeys(names, ""))
    with pytest.raises(InputError, match="in the model directory"):
        validate_output_directory(model / relative_path)


def test_siblings_of_models_and_task_bundles_are_accepted(tmp_path, model_directory):
    validate_output_directory(model_directory / ".." / "masks")
    validate_output_directory(write_files(tmp_path / "task", {"configs/metadata.json": ""}) / "output")


def test_symlink_into_model_directory_is_rejected(tmp_path, model_directory):
    (tmp_path / "link").symlink_to(model_directory / "configs")
    with pytest.raises(InputError, match="in the model directory"):
        validate_output_directory(tmp_path / "link" / "masks")


def test_symlink_out_of_model_directory_is_rejected(tmp_path, model_directory):
    (model_directory / "link").symlink_to(tmp_path / "masks")
    with pytest.raises(InputError, match="in the model directory"):
        validate_output_directory(model_directory / "link")


def test_run_directory_linked_into_model_directory_is_rejected(tmp_path, model_directory):
    (tmp_path / "adapted.run").symlink_to(model_directory / "configs")
    with pytest.raises(InputError, match="in the model directory"), lock_model_output(tmp_path / "adapted"):
        pass


def test_file_is_rejected_as_output_directory(tmp_path):
    with pytest.raises(InputError, match="not a directory"):
        validate_output_directory(write_files(tmp_path, {"file": ""}) / "file" / "output")


def test_output_file_may_only_exist_with_identical_content(tmp_path):
    path = write_files(tmp_path, {"scans.csv": "a"}) / "scans.csv"
    validate_output_file(path, b"a")
    with pytest.raises(InputError, match="differs"):
        validate_output_file(path, b"b")


@pytest.mark.parametrize("owner", [None, "check"])
def test_staging_writes_nothing_if_a_foreign_file_would_change(tmp_path, owner):
    write_files(tmp_path, {"sites.csv": "user"})
    with pytest.raises(InputError, match=r"sites\.csv"):
        stage(tmp_path, {"scans.csv": "new", "sites.csv": "new"}, owner=owner)
    assert read_visible_files(tmp_path) == {"sites.csv": "user"}


def test_staging_replaces_owned_files_and_deletes_obsolete_ones(tmp_path):
    stage(tmp_path, {"a": "1", "obsolete": "1", "edited": "1"}, owner="check")
    write_files(tmp_path, {"edited": "user"})
    stage(tmp_path, {"a": "2"}, owner="check")
    assert read_visible_files(tmp_path) == {"a": "2", "edited": "user"}


def test_staging_preserves_edits_of_owned_files(tmp_path):
    stage(tmp_path, {"a": "1"}, owner="compare", is_claimed=True)
    write_files(tmp_path, {"a": "user"})
    with pytest.raises(InputError, match="never overwritten"):
        stage(tmp_path, {"a": "2"}, owner="compare", is_claimed=True)


def test_staging_replaces_files_of_a_claimed_directory_without_hashes(tmp_path):
    stage(write_files(tmp_path, {"a": "1"}), {"a": "2"}, owner="compare", is_claimed=True)
    assert read_visible_files(tmp_path) == {"a": "2"}


def test_claim_accepts_only_the_same_identity(tmp_path):
    for _ in range(2):
        claim_directory(tmp_path, "job.json", {"model": "a"}, description="another job")
    with pytest.raises(InputError, match="holds another job"):
        claim_directory(tmp_path, "job.json", {"model": "b"}, description="another job")
    with pytest.raises(InputError, match="not empty"):
        claim_directory(tmp_path, "other.json", {}, description="another job")
