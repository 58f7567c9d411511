"""The random shapes that phantoms are composed of, and the writer of a phantom data set."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from clms_monai.io import atomic_path, write_csv

_TRAIN_FRACTION = 0.75


class ShapeSampler:
    """Samples random fields on a grid of `shape`. Every method returns an array of that shape.

    Attributes:
        coordinates: one array per axis, with values from -1 to 1.
    """

    def __init__(self, rng: np.random.Generator, shape: Sequence[int]) -> None:
        self.rng = rng
        self.shape = tuple(shape)
        self.coordinates = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij")

    def sample_texture(self, scale: float) -> np.ndarray:
        """Return smoothed noise with standard deviation 1. `scale` is the sigma, as a fraction of each axis."""
        noise = ndimage.gaussian_filter(self.rng.normal(size=self.shape), [scale * size for size in self.shape])
        return noise / noise.std()

    def sample_distance(self, centre: Sequence[float] | np.ndarray, radii: Sequence[float]) -> np.ndarray:
        """Return the squared normalised distance field of a randomly perturbed ellipsoid. It is below 1 inside."""
        perturbed_centre = np.add(centre, self.rng.normal(0, 0.03, len(centre)))
        perturbed_radii = np.multiply(radii, self.rng.uniform(0.8, 1.2, len(radii)))
        distance = sum(
            ((coordinate - offset) / radius) ** 2
            for coordinate, offset, radius in zip(self.coordinates, perturbed_centre, perturbed_radii, strict=True)
        )
        return distance + 0.08 * self.sample_texture(0.06)

    def sample_ellipsoid(self, centre: Sequence[float], radii: Sequence[float]) -> np.ndarray:
        """Return the boolean mask of a randomly perturbed ellipsoid."""
        return self.sample_distance(centre, radii) < 1


def map_tissue_properties(
    properties: Mapping[str, Iterable[float]], masks: Mapping[str, np.ndarray], shape: tuple[int, ...]
) -> np.ndarray:
    """Return the properties of each voxel's tissue, of shape (P, *shape).

    Args:
        properties: P values for each tissue. The first tissue is the background.
        masks: a boolean mask of `shape` for each other tissue. Later masks overwrite earlier ones.
    """
    tissue_names = list(properties)
    tissue_indices = np.zeros(shape, int)
    for name, mask in masks.items():
        tissue_indices[mask] = tissue_names.index(name)
    return np.array(list(properties.values())).T[:, tissue_indices]


@dataclass(frozen=True)
class Phantom:
    """One generated case.

    Attributes:
        image: a volume (X, Y, Z) in LPS orientation, or an RGB image (H, W, 3) with values in [0, 1].
        label: of shape (X, Y, Z) or (H, W).
        manifest_fields: additional columns of the case's manifest row.
    """

    image: np.ndarray
    label: np.ndarray
    manifest_fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PhantomDataset:
    """The phantom data set of a task.

    Attributes:
        generate_case: generates one case from a random generator, a site and a shape.
        sites: the source site and the target site.
        shape: the default spatial shape.
        case_count: the default number of cases per site.
        field_of_view_mm: the extent of a volume; None for 2D images.
    """

    generate_case: Callable[[np.random.Generator, str, tuple[int, ...]], Phantom]
    sites: tuple[str, str]
    shape: tuple[int, ...]
    case_count: int
    field_of_view_mm: tuple[float, float, float] | None = None

    def write(
        self, output_directory: Path, *, case_count: int | None = None, shape: tuple[int, ...] = (), seed: int = 0
    ) -> Path:
        """Write `case_count` cases per site, the last quarter as split `test`, and return the manifest's path."""
        case_count = case_count or self.case_count
        suffix = ".nii" if self.field_of_view_mm else ".png"
        rows = []
        for site_index, site in enumerate(self.sites):
            for case_index in range(case_count):
                case_id = f"phantom_{'ab'[site_index]}{case_index}"
                row = {
                    "case": case_id,
                    "site": site,
                    "split": "train" if case_index < _TRAIN_FRACTION * case_count else "test",
                    "image": f"images/{case_id}{suffix}",
                    "label": f"labels/{case_id}{suffix}",
                }
                phantom = self.generate_case(
                    np.random.default_rng([seed, site_index, case_index]), site, shape or self.shape
                )
                self._write_array(phantom.image, output_directory / row["image"])
                self._write_array(phantom.label, output_directory / row["label"])
                rows.append(row | phantom.manifest_fields)
        manifest_path = output_directory / "manifest.csv"
        write_csv(manifest_path, pd.DataFrame(rows))
        return manifest_path

    def _write_array(self, array: np.ndarray, path: Path) -> None:
        with atomic_path(path) as temporary_path:
            if self.field_of_view_mm:
                spacing = np.divide(self.field_of_view_mm, array.shape)
                affine = np.diag([*spacing, 1]) * [-1, -1, 1, 1]  # NIfTI's world axes are RAS
                nib.save(nib.Nifti1Image(array, affine), temporary_path)
            else:
                Image.fromarray((array.clip(0, 1) * 255).round().astype(np.uint8)).save(temporary_path)
