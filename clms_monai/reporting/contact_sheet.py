"""Pages of thumbnails with label outlines, which reveal a mirrored or misaligned label."""

import math
from pathlib import Path

import matplotlib
import nibabel as nib
import numpy as np
from monai.data import MetaTensor
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from clms_monai.io.formats.image_2d import get_class_colour
from clms_monai.io.geometry import Grid
from clms_monai.io.label_maps import IGNORE_LABEL
from clms_monai.io.writing import atomic_path

_THUMBNAIL_PIXELS = 192
_CAPTION_PIXELS = 18
_MAX_CAPTION_LENGTH = 31
_TILES_PER_ROW = 8
_TILES_PER_PAGE = 96
_MIN_ANISOTROPY = 1.1  # the ratio of the largest to the median spacing from which an axis is the slice axis


class ContactSheetWriter:
    """Writes `contact_sheet.png`, `contact_sheet_2.png` and so on. Only the current page is held in memory.

    Args:
        output_directory: the directory to write to.
        case_count: the number of calls of `add_case` after which the last page is written.
    """

    def __init__(self, output_directory: Path, case_count: int) -> None:
        self._output_directory = output_directory
        self._case_count = case_count
        self._added_count = 0
        self._tiles: list[Image.Image] = []
        # Pillow's default font lacks most characters outside ASCII.
        self._font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size=10)

    def add_case(self, case_id: str, image: MetaTensor | None, label: MetaTensor | None) -> None:
        """Add a tile for `image` (C, *spatial), or None if it is unreadable, with its `label` (1, *spatial)."""
        tile = Image.new("RGB", (_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS + _CAPTION_PIXELS))
        draw = ImageDraw.Draw(tile)
        if image is None:
            centre = _THUMBNAIL_PIXELS / 2
            draw.text((centre, centre), "cannot be read", fill="red", font=self._font, anchor="mm")
        else:
            thumbnail = _create_thumbnail(image, label)
            left = (_THUMBNAIL_PIXELS - thumbnail.width) // 2
            top = (_THUMBNAIL_PIXELS - thumbnail.height) // 2
            tile.paste(thumbnail, (left, top))
        draw.text((4, _THUMBNAIL_PIXELS + 2), _format_caption(case_id), fill="white", font=self._font)
        self._tiles.append(tile)
        self._added_count += 1
        if len(self._tiles) == _TILES_PER_PAGE or self._added_count == self._case_count:
            self._write_page()

    def _write_page(self) -> None:
        tile_width, tile_height = self._tiles[0].size
        column_count = min(_TILES_PER_ROW, len(self._tiles))
        row_count = math.ceil(len(self._tiles) / _TILES_PER_ROW)
        page = Image.new("RGB", (tile_width * column_count, tile_height * row_count))
        for index, tile in enumerate(self._tiles):
            row, column = divmod(index, _TILES_PER_ROW)
            page.paste(tile, (column * tile_width, row * tile_height))
        page_number = math.ceil(self._added_count / _TILES_PER_PAGE)
        file_name = "contact_sheet.png" if page_number == 1 else f"contact_sheet_{page_number}.png"
        with atomic_path(self._output_directory / file_name) as temporary_path:
            page.save(temporary_path)
        self._tiles = []


def _format_caption(case_id: str) -> str:
    caption = " ".join(case_id.split())
    if len(caption) <= _MAX_CAPTION_LENGTH:
        return caption
    part_length = (_MAX_CAPTION_LENGTH - len("...")) // 2
    return f"{caption[:part_length]}...{caption[-part_length:]}"


def _create_thumbnail(image: MetaTensor, label: MetaTensor | None) -> Image.Image:
    """Return an RGB view of `image` at its physical aspect ratio, with the outline of each class in `label`."""
    grid = Grid.from_image(image)
    mask = np.zeros(grid.shape, np.uint8)
    if label is not None:
        mask = label.numpy()[0].copy()
        mask[mask == IGNORE_LABEL] = 0
    if len(grid.shape) == 3:
        pixels, mask, extent = _extract_slice(image.numpy()[0], mask, grid)
    else:
        is_colour = len(image) == 3
        pixels = image.numpy() if is_colour else image.numpy()[:1]
        extent = grid.spacing[:2] * grid.shape
    width, height = (max(1, round(_THUMBNAIL_PIXELS * length / extent.max())) for length in extent)

    low, high = np.percentile(pixels, (0.5, 99.5))
    normalized = np.clip((pixels - low) / (high - low or 1), 0, 1)
    channels = np.broadcast_to((normalized * 255).astype(np.uint8), (3, *mask.shape))
    rgb = np.array(Image.fromarray(channels.T.copy()).resize((width, height)))

    resized_mask = np.array(Image.fromarray(mask.T.copy()).resize((width, height), Image.Resampling.NEAREST))
    is_boundary = ndimage.minimum_filter(resized_mask, 3) != ndimage.maximum_filter(resized_mask, 3)
    for value in np.unique(resized_mask[resized_mask > 0]):
        rgb[is_boundary & (resized_mask == value)] = get_class_colour(int(value))
    return Image.fromarray(rgb)


def _extract_slice(volume: np.ndarray, mask: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Extract the slice with the most foreground, or else the middle one, in radiological orientation.

    Returns:
        The pixels (1, W, H), the mask (W, H) and the extent (2,) in millimetres.
    """
    spacing = grid.spacing
    if grid.spacing_known:
        target_orientation = nib.orientations.axcodes2ornt("LPI")
        transform = nib.orientations.ornt_transform(nib.io_orientation(grid.affine), target_orientation)
        volume = nib.apply_orientation(volume, transform)
        mask = nib.apply_orientation(mask, transform)
        spacing = spacing[np.argsort(transform[:, 0])]
    if spacing.max() > _MIN_ANISOTROPY * np.median(spacing):
        slice_axis = int(spacing.argmax())
    else:
        slice_axis = min((2, 1, 0), key=lambda axis: mask.shape[axis])
    in_plane_axes = tuple(axis for axis in range(3) if axis != slice_axis)
    areas = np.count_nonzero(mask, axis=in_plane_axes)
    slice_index = int(areas.argmax()) if areas.any() else len(areas) // 2
    extent = np.delete(spacing * mask.shape, slice_axis)
    return volume.take(slice_index, slice_axis)[None], mask.take(slice_index, slice_axis), extent
