"""Generated cases and prediction reports."""

import base64
import io

import numpy as np
import torch
from monai.data import MetaTensor
from PIL import Image

from clms_monai.reporting.prediction_report import write_prediction_report
from clms_monai.reporting.prediction_tables import CaseSummary
from clms_monai.reporting.viewer_selection import ViewerSelection


def decode_image(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))


def create_summary(case_id, quality=0.5, **fields):
    defaults = {"sizes": (12.0,), "unit": "ml", "component_counts": (1,), "fingerprint": "original"}
    return CaseSummary(case_id=case_id, quality=quality, **defaults | fields)


def create_noise_case(shape=(32, 32, 12)):
    """Return a scan of noise, which compresses worst, and labels that fill its middle half along each axis."""
    scan = MetaTensor(torch.rand(1, *shape, generator=torch.Generator().manual_seed(0)), affine=np.diag([1, 1, 2, 1]))
    labels = np.zeros(shape, np.uint8)
    labels[tuple(slice(size // 4, size - size // 4) for size in shape)] = 1
    return scan, labels


def write_report(path, cases, shape=(32, 32, 12), class_names=("gland",), **options):
    scan, labels = create_noise_case(shape)
    selection = ViewerSelection(len(cases))
    for case in cases:
        selection.add_case(case, scan, lambda: labels)
    viewers = selection.merge([selection], cases)
    write_prediction_report(path, cases, viewers, class_names=class_names, site_names=["source"], **options)
    return path
