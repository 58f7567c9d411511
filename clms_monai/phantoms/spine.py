"""3D spine phantoms in sagittal slices, for the simulated water and in-phase images of Dixon MRI."""

import numpy as np
from scipy import ndimage

from clms_monai.phantoms.base import Phantom, PhantomDataset, ShapeSampler, map_tissue_properties

# Water signal and fat signal.
_TISSUE_PROPERTIES = {
    "air": (0, 0),
    "fat": (0.1, 0.5),
    "viscera": (0.22, 0.1),
    "muscle": (0.35, 0.05),
    "fluid": (0.7, 0),
    "cortex": (0.08, 0.04),
    "marrow": (0.2, 0.15),
    "disc": (0.65, 0),
}


def generate_phantom(rng: np.random.Generator, site: str, shape: tuple[int, ...]) -> Phantom:
    """Return an int16 volume and the mask of its intervertebral discs, both of `shape`."""
    sampler = ShapeSampler(rng, shape)
    x, y, z = sampler.coordinates
    y_offset = y - rng.normal(0, 0.04) - 0.08 * np.sin(2 * z + rng.uniform(0, 6))
    x_offset = x - rng.normal(0, 0.05)
    spine_distance = (x_offset / rng.uniform(0.55, 0.7)) ** 2 + (y_offset / rng.uniform(0.2, 0.25)) ** 2
    spine_distance += 0.08 * sampler.sample_texture(0.06)
    vertebra_phase = (z * rng.uniform(1.3, 1.7) + rng.uniform()) % 1
    masks = {
        "fat": sampler.sample_ellipsoid((0, -0.3, 0), (9, 1.2, 9)),
        "viscera": y < 0.5,
        "muscle": sampler.sample_ellipsoid((0, 0.55, 0), (2, 0.22, 9))
        | ((sampler.sample_texture(0.08) > 0.3) & (y_offset < -0.3)),
        "fluid": (x / 0.22) ** 2 + ((y_offset - 0.36) / 0.08) ** 2 < 1,
        "cortex": spine_distance < 1.3,
        "marrow": (spine_distance < 0.85) & (vertebra_phase > 0.4) & (vertebra_phase < 0.95),
        "disc": (spine_distance < 1) & (vertebra_phase < 0.35),
    }
    water, fat = map_tissue_properties(_TISSUE_PROPERTIES, masks, shape)
    signal = water + fat if site == "in_phase" else water
    bias_field = 1 + 0.2 * y
    image = signal * (1 + 0.08 * sampler.sample_texture(0.02)) * bias_field
    image = ndimage.gaussian_filter(image, (0, 0.5, 0.3))
    scan = np.abs(image + rng.normal(0, 0.025, shape)) * rng.uniform(600, 900)
    return Phantom(scan.astype(np.int16), masks["disc"].astype(np.uint8))


PHANTOMS = PhantomDataset(
    generate_phantom, ("water", "in_phase"), shape=(16, 64, 32), case_count=8, field_of_view_mm=(72, 150, 96)
)
