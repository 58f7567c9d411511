"""3D heart phantoms in coronal slices for simulated MRI and CT, with the label values of MMWHS."""

import numpy as np
from scipy import ndimage

from clms_monai.phantoms.base import Phantom, PhantomDataset, ShapeSampler, map_tissue_properties

# Intensity in fat-suppressed MRI, Hounsfield units in contrast-enhanced CT, and label value.
_TISSUE_PROPERTIES = {
    "lung": (0.06, -850, 0),
    "bone": (0.08, 650, 0),
    "liver": (0.35, 70, 0),
    "fat": (0.16, -90, 0),
    "right heart": (0.75, 170, 600),
    "myocardium": (0.34, 70, 205),
    "left atrium": (0.8, 240, 420),
    "left ventricle": (0.85, 250, 500),
    "aorta": (0.9, 270, 820),
}
# The MRI's field of view includes more lung than the CT's, so blood has a lower z-score in the CT.
_MRI_FIELD_OF_VIEW_SCALE = 1.4


def generate_phantom(rng: np.random.Generator, site: str, shape: tuple[int, ...]) -> Phantom:
    """Return an int16 volume and its label map, both of `shape`."""
    sampler = ShapeSampler(rng, shape)
    x, y, z = sampler.coordinates
    if site != "ct":
        x = _MRI_FIELD_OF_VIEW_SCALE * x
        z = _MRI_FIELD_OF_VIEW_SCALE * z
        sampler.coordinates = (x, y, z)
    ventricle_distance = sampler.sample_distance((0.32, -0.1, -0.32), (0.36, 1.0, 0.3))
    # The ribs repeat along z and descend anteriorly. Their cross-section is much smaller than a chamber's.
    rib_phase = ((z - 0.2 * y) / 0.44 + rng.uniform()) % 1 - 0.5
    masks = {
        "bone": ((np.abs(x) - 0.9) / 0.065) ** 2 + (rib_phase / 0.21) ** 2 < 1,
        "liver": sampler.sample_ellipsoid((-0.5, 0, -1.1), (0.9, 9, 0.5)),
        "fat": sampler.sample_ellipsoid((0.05, 0, -0.05), (0.8, 2, 0.8)),
        "right heart": sampler.sample_ellipsoid((-0.42, 0, -0.25), (0.26, 1.3, 0.36)),
        "myocardium": ventricle_distance < 2.1,
        "left atrium": sampler.sample_ellipsoid((0.3, 0.4, 0.36), (0.34, 0.9, 0.24)),
        "left ventricle": ventricle_distance < 1,
        "aorta": sampler.sample_ellipsoid((-0.24, -0.1, 0.48), (0.18, 0.9, 0.42)),
    }
    mri_intensity, hounsfield_units, label = map_tissue_properties(_TISSUE_PROPERTIES, masks, shape)
    if site == "ct":
        image = ndimage.gaussian_filter(hounsfield_units + 15 * sampler.sample_texture(0.02), (0.5, 0, 0.5))
        scan = image + rng.normal(0, 40, shape)
    else:
        image = mri_intensity * (1 + 0.08 * sampler.sample_texture(0.02))
        bias_field = 1 + 0.06 * sampler.sample_texture(0.2)
        image = ndimage.gaussian_filter(image * bias_field, (0.6, 0, 0.6))
        scan = np.abs(image + rng.normal(0, 0.03, shape)) * rng.uniform(600, 900)
    return Phantom(scan.astype(np.int16), label.astype(np.int16))


PHANTOMS = PhantomDataset(
    generate_phantom, ("mr", "ct"), shape=(64, 12, 64), case_count=8, field_of_view_mm=(150, 84, 150)
)
