"""2D polyp phantoms for two simulated endoscopes."""

import numpy as np

from clms_monai.phantoms.base import Phantom, PhantomDataset, ShapeSampler


def generate_phantom(rng: np.random.Generator, site: str, shape: tuple[int, ...]) -> Phantom:
    """Return an RGB image (H, W, 3) and its polyp mask (H, W). `site_b` has vignetting and a green colour cast."""
    sampler = ShapeSampler(rng, shape)
    lumen_distance = sampler.sample_distance(rng.uniform(-0.7, 0.7, 2), (0.4, 0.4)).clip(0)
    illumination = 1 - 0.85 * np.exp(-lumen_distance)
    folds = 1 + 0.08 * np.sin(5 * np.sqrt(lumen_distance))
    wall_intensity = illumination * folds * (1 + 0.04 * sampler.sample_texture(0.02))
    image = wall_intensity[..., None] * (0.75, 0.42, 0.33)

    polyp_centre = rng.uniform(-0.5, 0.5, 2)
    polyp_radius = rng.uniform(0.25, 0.45)
    polyp_distance = sampler.sample_distance(polyp_centre, (polyp_radius, polyp_radius))
    polyp_mask = polyp_distance < 1
    polyp_intensity = (1 - 0.25 * polyp_distance) * (1 + 0.07 * sampler.sample_texture(0.01))
    image = np.where(polyp_mask[..., None], polyp_intensity[..., None] * (0.88, 0.42, 0.36), image)
    if site == "site_b":
        vignette = 0.45 + 0.65 * np.exp(-sum(coordinate**2 for coordinate in sampler.coordinates))
        image = image * (0.88, 1.0, 0.95) * np.atleast_3d(vignette)
    return Phantom(image + rng.normal(0, 0.01, image.shape), polyp_mask)


PHANTOMS = PhantomDataset(generate_phantom, ("site_a", "site_b"), shape=(80, 80), case_count=48)
