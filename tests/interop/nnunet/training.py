"""Training a tiny model with stock nnU-Net, in this process."""

import json
import os
import warnings
from unittest import mock

import nibabel as nib
import numpy as np
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from tests.interop.nnunet.factories import write_case

_ITERATION_COUNT = 40


def train_with_stock(root, plans, dataset, *, folds=("all",), trainer_name="nnUNetTrainer", **case_options):
    """Train the last configuration in `plans` on five phantoms, and return the results directory."""
    name = list(plans["configurations"])[-1]
    environment = {f"nnUNet_{kind}": str(root / kind) for kind in ("raw", "preprocessed", "results")}
    with (
        mock.patch.dict(os.environ, environment, nnUNet_n_proc_DA="0"),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
    ):
        _preprocess_cases(root, plans, dataset, name, case_options)
        for seed, fold in enumerate(folds):
            torch.manual_seed(seed)
            np.random.seed(seed)
            trainer = get_trainer_from_args(plans["dataset_name"], name, fold, trainer_name, device=torch.device("cpu"))
            trainer.num_epochs = 1
            trainer.num_iterations_per_epoch = _ITERATION_COUNT
            trainer.num_val_iterations_per_epoch = 1
            trainer.logger.plot_progress_png = lambda directory: None  # it takes longer than the training
            trainer.run_training()
    return root / "results" / plans["dataset_name"] / f"{trainer_name}__nnUNetPlans__{name}"


def _preprocess_cases(root, plans, dataset, configuration_name, case_options):
    manager = PlansManager(plans)
    configuration = manager.get_configuration(configuration_name)
    directory = root / "preprocessed" / plans["dataset_name"]
    (directory / configuration.data_identifier).mkdir(parents=True)
    for name, content in {"nnUNetPlans": plans, "dataset": dataset, "dataset_fingerprint": {}}.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    for seed in range(1, 6):
        paths, label = write_case(root / "raw", seed, channel_count=len(dataset["channel_names"]), **case_options)
        if "ignore" in dataset["labels"]:
            label[:, :, ::4] = dataset["labels"]["ignore"]
        label_path = root / "raw" / f"label{seed}.nii.gz"
        nib.save(nib.Nifti1Image(label, nib.load(paths[0]).affine), label_path)
        output = directory / configuration.data_identifier / f"case{seed}"
        DefaultPreprocessor(verbose=False).run_case_save(
            str(output), list(map(str, paths)), str(label_path), manager, configuration, dataset
        )
