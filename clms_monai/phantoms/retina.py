"""2D phantoms of retinal vessel trees with a given width and tortuosity, for two simulated cameras."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from clms_monai.phantoms.base import Phantom, PhantomDataset, ShapeSampler

_SUPERSAMPLING_FACTOR = 4
_TRUNK_COUNT = 5


def generate_vessel_tree(rng: np.random.Generator, size: int, *, width: float, tortuosity: float) -> np.ndarray:
    """Return the fraction of each pixel that vessels cover, of shape (size, size).

    Args:
        width: the width of a trunk, as a fraction of `size`.
        tortuosity: the amplitude, in radians, of a vessel's oscillation around its mean direction.
    """
    canvas_size = _SUPERSAMPLING_FACTOR * size
    canvas = Image.new("L", (canvas_size, canvas_size))
    # Points are complex numbers in the unit square.
    optic_disc = complex(*rng.uniform(0.4, 0.6, 2))
    pending_segments = []
    for index in range(_TRUNK_COUNT):
        angle = (index + rng.uniform(0, 0.6)) * 2 * np.pi / _TRUNK_COUNT
        pending_segments.append((optic_disc, angle, width, True))
    arc_length = np.linspace(0, 0.3, 60)
    while pending_segments:
        start, angle, segment_width, is_trunk = pending_segments.pop()
        mean_angles = angle + rng.normal(0, 1.5) * arc_length
        oscillation = tortuosity * np.sin(arc_length * rng.uniform(40, 55) + rng.uniform(0, 2 * np.pi))
        path = start + np.exp(1j * (mean_angles + oscillation)).cumsum() * arc_length[1]
        points = [(canvas_size * point.real, canvas_size * point.imag) for point in path]
        ImageDraw.Draw(canvas).line(points, 255, max(1, round(canvas_size * segment_width)), joint="curve")
        if is_trunk:
            for branch_angle in (-0.5, 0.5):
                pending_segments.append((path[-1], mean_angles[-1] + branch_angle, 0.8 * segment_width, False))
    return np.asarray(canvas.reduce(_SUPERSAMPLING_FACTOR)) / 255


def generate_phantom(rng: np.random.Generator, site: str, shape: tuple[int, ...]) -> Phantom:
    """Return an RGB image (H, H, 3), its vessel mask (H, H) and its diagnosis.

    With Plus disease, vessels are wider and more tortuous; the distributions of the two diagnoses overlap slightly.
    `camera_b` has lower contrast, blur and uneven illumination.
    """
    has_plus_disease = rng.uniform() < 0.4
    width, tortuosity = rng.normal((0.026, 0.75) if has_plus_disease else (0.021, 0.4), (0.002, 0.13))
    vessels = generate_vessel_tree(rng, shape[0], width=width, tortuosity=abs(tortuosity))
    sampler = ShapeSampler(rng, shape)
    radius = np.hypot(*sampler.coordinates)
    retina = (1 - 0.2 * radius**2) * (1 + 0.03 * sampler.sample_texture(0.03))
    image = retina[..., None] * (0.85, 0.45, 0.2) * (1 - vessels[..., None] * (0.15, 0.4, 0.3))
    if site == "camera_b":
        illumination = np.exp(-0.2 * sampler.sample_distance(rng.uniform(-0.6, 0.6, 2), (1, 1)))
        image = ndimage.gaussian_filter(0.9 * image + (0.06, 0.05, 0.03), (0.4, 0.4, 0)) * illumination[..., None]
    is_in_aperture = radius < 1
    image = (image + rng.normal(0, 0.01, image.shape)) * is_in_aperture[..., None]
    return Phantom(image, (vessels > 0.5) & is_in_aperture, {"plus": int(has_plus_disease)})


PHANTOMS = PhantomDataset(generate_phantom, ("camera_a", "camera_b"), shape=(128, 128), case_count=64)
