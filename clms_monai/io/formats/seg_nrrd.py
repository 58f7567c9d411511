"""Reading and writing 3D Slicer segmentations (`.seg.nrrd`)."""

import gzip
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from clms_monai.errors import InputError
from clms_monai.io.formats.image_2d import get_class_colour
from clms_monai.io.formats.itk import create_reader, open_itk
from clms_monai.io.geometry import LPS_TO_RAS, Grid, LazyImage
from clms_monai.io.validation import translate_decoder_errors

_SEGMENT_KEY = re.compile(r"Segment(\d+)_(?:ID|Name|LabelValue)")


@dataclass(frozen=True)
class _Segment:
    name: str
    layer_index: int
    stored_value: int


def open_nrrd_label(path: Path, target: Grid | None) -> LazyImage:
    """Read the header of a Slicer segmentation, whose layers become channels, or of a plain NRRD mask.

    Args:
        path: the file. Its header fields, not its name, identify a segmentation.
        target: the grid of the scan, if known.
    """
    with translate_decoder_errors(path, "NRRD"):
        fields = _read_fields(path)
        segments = _parse_segments(fields)
    if not segments and not any(key.startswith("Segmentation_") for key in fields):
        return open_itk(path)
    image = open_itk(path, allow_channels=True)
    names = {value: segment.name for value, segment in segments.items()}
    # Slicer saves an empty segmentation as one voxel whose geometry is unrelated to the scan's.
    if target is not None and set(image.grid.shape) == {1} and not image.load().any():
        return LazyImage(image.name, target, lambda: np.zeros((1, *target.shape), np.uint8), segments=names)
    return replace(
        image, load=lambda: _renumber_layers(image.name, image.load(), segments), is_cropped=True, segments=names
    )


def write_seg_nrrd(path: Path, mask: np.ndarray, affine: np.ndarray, segments: Mapping[int, str]) -> None:
    """Write a Slicer segmentation. ITK's writer is not used, because it does not report a failed write.

    Args:
        path: the output file.
        mask: uint8, (X, Y, Z).
        affine: 4 x 4, from voxel indices to RAS millimetres.
        segments: the name of each non-zero value of `mask`.
    """
    lps_affine = LPS_TO_RAS @ affine
    lines = [
        "NRRD0004",
        "type: unsigned char",
        "dimension: 3",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, mask.shape))}",
        f"space directions: {' '.join(map(_format_vector, lps_affine[:3, :3].T))}",
        "kinds: domain domain domain",
        "encoding: gzip",
        f"space origin: {_format_vector(lps_affine[:3, 3])}",
    ]
    for key, text in _create_fields(segments, mask.shape).items():
        escaped = text.replace("\\", "\\\\").replace("\r", " ").replace("\n", "\\n")
        lines.append(f"{key}:={escaped}")
    header = "\n".join(lines) + "\n\n"
    path.write_bytes(header.encode() + gzip.compress(mask.tobytes("F"), compresslevel=6, mtime=0))


def _read_fields(path: Path) -> dict[str, str]:
    reader = create_reader(path)
    reader.ReadImageInformation()
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.startswith("Segment")}


def _parse_segments(fields: Mapping[str, str]) -> dict[int, _Segment]:
    """Return the segments, keyed by a value that is unique across layers."""
    indices = sorted({int(match[1]) for key in fields if (match := _SEGMENT_KEY.fullmatch(key))})
    segments = []
    for index in indices:
        # Before Slicer 4.11, each segment had its own layer, and neither LabelValue nor Layer was written.
        stored_value = fields.get(f"Segment{index}_LabelValue")
        layer_index = fields.get(f"Segment{index}_Layer", 0 if stored_value else index)
        segments.append(_Segment(fields.get(f"Segment{index}_Name", ""), int(layer_index), int(stored_value or 1)))
    segments_by_value = {segment.stored_value: segment for segment in segments}
    if len(segments_by_value) == len(segments):
        return segments_by_value
    return dict(enumerate(segments, start=1))  # each layer numbers its segments from 1, so stored values repeat


def _renumber_layers(file_name: str, layers: np.ndarray, segments: Mapping[int, _Segment]) -> np.ndarray:
    """Return `layers`, (layers, *spatial), with each segment's key in `segments` as its value."""
    if len(layers) == 1 and all(segment.layer_index == 0 for segment in segments.values()):
        return layers
    result = np.zeros(layers.shape, np.uint16)
    for value, segment in segments.items():
        if not 0 <= segment.layer_index < len(layers):
            raise InputError(
                f"{file_name}: the segment {segment.name!r} is in layer {segment.layer_index}, "
                f"and the file has {len(layers)} layers."
            )
        result[segment.layer_index][layers[segment.layer_index] == segment.stored_value] = value
    undeclared = layers[(layers != 0) & (result == 0)]
    if undeclared.size:
        raise InputError(f"{file_name}: has the value {undeclared[0]}, which no segment of its layer declares.")
    return result


def _create_fields(segments: Mapping[int, str], shape: Sequence[int]) -> dict[str, str]:
    fields = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for index, (value, name) in enumerate(segments.items()):
        segment_fields = {
            "ID": f"Segment_{value}",
            "Name": name,
            "NameAutoGenerated": "0",
            "Color": " ".join(f"{component / 255:.3f}" for component in get_class_colour(index + 1)),
            "LabelValue": str(value),
            "Layer": "0",
            "Extent": " ".join(f"0 {size - 1}" for size in shape),
        }
        fields |= {f"Segment{index}_{key}": text for key, text in segment_fields.items()}
    return fields


def _format_vector(vector: Iterable[float]) -> str:
    return "(" + ",".join(repr(float(component) + 0.0) for component in vector) + ")"
