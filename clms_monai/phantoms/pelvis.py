"""3D pelvic phantoms for two simulated MRI scanners."""

import numpy as np
from scipy import ndimage

from clms_monai.phantoms.base import Phantom, PhantomDataset, ShapeSampler


def generate_phantom(rng: np.random.Generator, site: str, shape: tuple[int, ...]) -> Phantom:
    """Return an int16 volume and its prostate mask, both of `shape`.

    `site_b` has the bias field of a posterior surface coil, higher contrast and more noise.
    """
    sampler = ShapeSampler(rng, shape)
    x, y, _ = sampler.coordinates
    image = np.zeros(shape)
    image[sampler.sample_ellipsoid((0, 0, 0), (1.0, 0.9, 9))] = 0.85  # fat
    image[sampler.sample_ellipsoid((0, 0, 0), (0.75, 0.65, 9))] = 0.25  # muscle
    for femur_x in (-0.62, 0.62):
        image[sampler.sample_ellipsoid((femur_x, -0.1, 0), (0.14, 0.2, 3))] = 0.7
    image[sampler.sample_ellipsoid((0, -0.4, 0.7), (0.28, 0.2, 0.6))] = 1.0  # bladder
    image[sampler.sample_ellipsoid((0, 0.42, 0), (0.12, 0.1, 9))] = 0.08  # rectum
    gland_mask = sampler.sample_ellipsoid((0, 0.03, -0.05), (0.28, 0.24, 0.7))
    image[gland_mask] = 0.55
    image = ndimage.gaussian_filter(image * (1 + 0.12 * sampler.sample_texture(0.012)), (0.6, 0.6, 0))
    noise_std = 0.02
    if site == "site_b":
        bias_field = 0.55 + 1.2 * np.exp(-(x**2 + (y - 1) ** 2) / 0.5)
        image = image.clip(0) ** 1.1 * bias_field
        noise_std = 0.025
    scan = np.abs(image + rng.normal(0, noise_std, shape)) * rng.uniform(600, 900)
    return Phantom(scan.astype(np.int16), gland_mask.astype(np.uint8))


PHANTOMS = PhantomDataset(
    generate_phantom, ("site_a", "site_b"), shape=(80, 80, 14), case_count=8, field_of_view_mm=(160, 160, 56)
)
