"""Reading and writing of scans and labels, discovery of cases, and atomic writes."""

from clms_monai.io.cases import Case
from clms_monai.io.discovery.search import find_cases
from clms_monai.io.headers import check_cases
from clms_monai.io.images import read_case, read_image
from clms_monai.io.label_maps import parse_label_map
from clms_monai.io.labels import IGNORE_LABEL, read_case_label, read_label
from clms_monai.io.masks import (
    find_mask,
    parse_mask_format,
    read_probabilities,
    validate_mask_format,
    write_mask,
    write_probabilities,
)
from clms_monai.io.writing import atomic_path, to_file_name, write_csv, write_json

__all__ = [
    "IGNORE_LABEL",
    "Case",
    "atomic_path",
    "check_cases",
    "find_cases",
    "find_mask",
    "parse_label_map",
    "parse_mask_format",
    "read_case",
    "read_case_label",
    "read_image",
    "read_label",
    "read_probabilities",
    "to_file_name",
    "validate_mask_format",
    "write_csv",
    "write_json",
    "write_mask",
    "write_probabilities",
]
