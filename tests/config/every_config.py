"""Runs every config of the imported package's bundles on small phantoms: `python every_config.py DIRECTORY`."""

import sys
from pathlib import Path

from monai.bundle import run

from clms_monai.bundle.tasks import list_shipped_bundles
from clms_monai.demonstration import get_demo_train_options, get_phantom_dataset


def run_configs(task, directory):
    """Run all configs of a task's bundle. `directory` receives `model`, `adapted`, `masks` and `scores`."""
    dataset = get_phantom_dataset(task)
    is_volumetric = dataset.field_of_view_mm is not None
    shape = [min(32, size) for size in dataset.shape]
    manifest = dataset.write(directory / "phantoms", case_count=2 if is_volumetric else 16, shape=shape)
    source_site, target_site = dataset.sites
    step_options = {"steps": 2, "batch_size": 2}
    train_options = get_demo_train_options(task) | step_options | {"presets#compact#size": 32, "site": source_site}
    del train_options["task"]
    config_directory = list_shipped_bundles()[task] / "configs"
    remaining_paths = set(config_directory.glob("*.json")) - {config_directory / "metadata.json"}
    for config_name, output_name, options in (
        ("train", "model", train_options),
        ("adapt", "adapted", {"model": directory / "model", "report": False, **step_options}),
        ("inference", "masks", {"model": directory / "adapted"}),
        ("evaluate", "scores", {"predictions": directory / "masks", "report": False}),
    ):
        paths = [config_directory / f"{config_name}.json", *config_directory.glob(f"multi_gpu_{config_name}.json")]
        options = {"data": manifest, "site": target_site, "output": directory / output_name, **options}
        options = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
        run(config_file=list(map(str, paths)), logging_file=False, **options)
        remaining_paths.difference_update(paths)
    if is_volumetric:  # `train` copies inference_3d.json into the model
        options = {"data": str(manifest), "site": source_site, "output": str(directory / "model_3d"), **step_options}
        run(
            config_file=str(config_directory / "train.json"),
            logging_file=False,
            spatial_dims=3,
            preset="compact",
            **options,
        )
        remaining_paths.remove(config_directory / "inference_3d.json")
    assert not remaining_paths, f"These configs were not run: {remaining_paths}"


if __name__ == "__main__":
    for task, bundle in list_shipped_bundles().items():
        run_configs(task, Path(sys.argv[1]) / task)
        print("ran", bundle)
