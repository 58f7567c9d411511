"""Tiny studies on disk, and records of adaptation runs."""

import json

import nibabel as nib
import numpy as np
import pandas as pd

from clms_monai.io import to_file_name
from clms_monai.reporting.adaptation import AdaptationExample, AdaptationRecord
from clms_monai.workflows.evaluate import Evaluation

AFFINE = np.diag([0.5, 1.0, 3.0, 1.0])
SPECIAL_CHARACTER_IDS = ["<b>x</b>", "=1+1", "a_b%", "$x_$ </script>", "007", "[1]"]


def create_block_mask(shift=0, value=1):
    """An 8 x 6 x 4 block. Shifted by s voxels, its Dice against the original is 1 - s / 8."""
    mask = np.zeros((24, 16, 8), np.uint8)
    mask[4 + shift : 12 + shift, 3:9, 1:5] = value
    return mask


def save_nifti(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine), path)


def write_data(root, labels, **columns):
    """`labels` maps case ids to masks. Further manifest columns are lists."""
    for index, label in enumerate(labels.values()):
        image = np.random.default_rng(index).random(label.shape, np.float32) + label
        save_nifti(root / f"images/{index}.nii.gz", image)
        save_nifti(root / f"labels/{index}.nii.gz", label)
    paths = {column: [f"{column}s/{index}.nii.gz" for index in range(len(labels))] for column in ("image", "label")}
    pd.DataFrame({"case": list(labels), **paths, **columns}).to_csv(root / "manifest.csv", index=False)


def write_masks(directory, masks, **record):
    for case, mask in masks.items():
        save_nifti(directory / f"{to_file_name(case)}.nii.gz", mask)
    if record:
        (directory / "predictions.json").write_text(json.dumps(record))


def write_study(root, ids=SPECIAL_CHARACTER_IDS):
    """`after` is better than `before` in every case, and the first mask of `before` is empty."""
    write_data(root, dict.fromkeys(ids, create_block_mask()))
    masks_before = {case: create_block_mask(index % 6 + 1, value=index > 0) for index, case in enumerate(ids)}
    write_masks(root / "before", masks_before)
    write_masks(root / "after", {case: create_block_mask(index % 6 // 2) for index, case in enumerate(ids)})


def run_evaluation(root, *directories, **options):
    defaults = {"data": root / "manifest.csv", "output": root / "out", "report": False, "device": "cpu"}
    return Evaluation(predictions=[root / directory for directory in directories], **defaults | options).run()


def create_adaptation_record(**changes):
    scan = np.random.default_rng(0).random((24, 16))
    before = create_block_mask(3)[..., 2]
    after = create_block_mask()[..., 2]
    fields = {
        "site": "<i>north</i>",
        "method": "clms_plus",
        "selection_reason": "Kept <u>teacher</u>.",
        "losses": [{"step": step, "stage": "style", "cycle": 1 / step, "$tv_": 0.1} for step in range(1, 50)]
        + [{"step": 50, "stage": "teacher", "dice": float("nan"), "replay": 0.3}],
        "candidates": [
            {"step": 0, "name": "source", "score": 0.4},
            {"step": 50, "name": "teacher", "score": 0.8, "flip_agreement": 0.9},
        ],
        "selected_name": "teacher",
        "review": [{"case": case, "quality": index / 10} for index, case in enumerate(SPECIAL_CHARACTER_IDS)],
        "examples": [
            AdaptationExample(
                case=SPECIAL_CHARACTER_IDS[0], quality=0.1, scan=scan, canonical=1 - scan, before=before, after=after
            ),
            AdaptationExample(case="wide", scan=scan, before=before, after=after, spacing=(1, 3)),
        ],
        "classes": ["prostate"],
    }
    return AdaptationRecord(**fields | changes)
