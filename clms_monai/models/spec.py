"""The specification of a model's input and output."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from clms_monai.errors import InputError, create_unknown_name_error

Activation = Literal["softmax", "sigmoid", "regions"]
IntensityRange = Literal["unit", "unknown"]


@dataclass(frozen=True, kw_only=True)
class SourceStatistics:
    """Averages over the source site's training cases. Each is None if it is unknown.

    Attributes:
        brightness: the mean of each channel, from 0 to 1.
        fractions: for each class, the fraction that it covers of the slices that contain it.
        areas: the same in mm².
        prior_fractions, prior_areas: published values, which the methods with size priors prefer to measured ones.
    """

    brightness: tuple[float, ...] | None = None
    fractions: tuple[float, ...] | None = None
    areas: tuple[float, ...] | None = None
    prior_fractions: tuple[float, ...] | None = None
    prior_areas: tuple[float, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The description of a model. Spatial axes are in the order (rows, columns, slices).

    Attributes:
        spatial_dims: 2 for a network that takes slices, or 3 for one that takes volumes.
        in_channels: the number of channels of a preprocessed scan.
        class_names: the K foreground classes, which have the indices 1 to K in a label map.
        activation: `softmax` for K + 1 output channels with the background first, `sigmoid` for one channel a class,
            or `regions` for sigmoid channels that may overlap.
        region_order: for `regions`, the channel indices in the order in which they are written to a label map, so
            that later ones overwrite earlier ones. None is the order of the channels.
        patch_size: the size of a training patch. Along an axis where it is None, it follows from the scans.
        inference_size: the in-plane size of the network's input in prediction, if that is larger than a patch.
        intensity_range: `unit` if preprocessing scales intensities to [-1, 1]; otherwise adaptation measures the range.
        flip_axes: the spatial axes along which a scan may be mirrored without changing its classes.
        allows_translator: False if the network must work alone in other programs. Adaptation then distils any
            translator into the network.
    """

    spatial_dims: int
    in_channels: int
    class_names: tuple[str, ...]
    activation: Activation
    region_order: tuple[int, ...] | None = None
    patch_size: tuple[int | None, ...]
    inference_size: int | None = None
    intensity_range: IntensityRange = "unknown"
    flip_axes: tuple[int, ...] = ()
    allows_translator: bool = True
    source_statistics: SourceStatistics = field(default_factory=SourceStatistics)

    def __post_init__(self) -> None:
        if self.spatial_dims not in (2, 3):
            raise InputError(f"spatial_dims must be 2 or 3, got {self.spatial_dims!r}.")
        if self.activation not in get_args(Activation):
            raise create_unknown_name_error("activation", self.activation, get_args(Activation))
        if not self.class_names:
            raise InputError("class_names must name at least one foreground class.")
        has_invalid_size = any(size is not None and size < 1 for size in self.patch_size)
        if len(self.patch_size) != self.spatial_dims or has_invalid_size:
            raise InputError(f"patch_size must be {self.spatial_dims} positive integers, got {self.patch_size}.")
        if not set(self.flip_axes) <= set(range(self.spatial_dims)):
            raise InputError(f"flip_axes must be axes from 0 to {self.spatial_dims - 1}, got {self.flip_axes}.")
        if self.region_order is not None and sorted(self.region_order) != list(range(self.class_count)):
            raise InputError(
                f"region_order must list the channels 0 to {self.class_count - 1}, got {self.region_order}."
            )

    @property
    def class_count(self) -> int:
        """The number of foreground classes, K."""
        return len(self.class_names)

    @property
    def out_channels(self) -> int:
        return self.class_count + 1 if self.activation == "softmax" else self.class_count
