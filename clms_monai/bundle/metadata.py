"""The schema of `configs/model.json` in the current format."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from clms_monai.errors import InputError
from clms_monai.models.spec import Activation, IntensityRange, ModelSpec, SourceStatistics

FORMAT_VERSION = 4
NEWEST_WEIGHTS = "models/model.pt"
# The task, preset and recipe of a model that came with its own preprocessing, as a bundle or as nnU-Net results.
IMPORTED = "imported"


class _Entry(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)


class SiteState(_Entry):
    """What segments one site's scans.

    Attributes:
        weights: the network's weights file, relative to the model directory.
        is_single_member: the directory's network is an `Ensemble`, and `weights` are those of one member alone.
        translator: the config of a module that is applied to the image before the network.
        translator_weights: the weights file of `translator`.
        offsets: a value for each foreground class that is added to its logit.
        per_scan: the config of a method that adapts the network to each scan.
    """

    weights: str = NEWEST_WEIGHTS
    is_single_member: bool = False
    translator: dict[str, Any] | None = None
    translator_weights: str | None = None
    offsets: list[float] = []
    per_scan: dict[str, Any] | None = None


class SiteMetadata(SiteState):
    """A site's state and how it was made.

    Attributes:
        name: the state's name, which joins `members` with `+`.
        members: the sites whose scans the state was made from.
        cases: the number of those scans.
        signature: feature statistics of those scans, by which a scan is routed to the state.
    """

    name: str
    members: list[str]
    method: str
    cases: int
    outcome: str
    seed: int
    settings: dict[str, Any]
    signature: dict[str, list[float]] | None = None


class AuxiliaryModule(_Entry):
    """The config and weights file of a module that is trained at the source and never adapted."""

    module: dict[str, Any]
    weights: str


class SourceSummary(_Entry):
    """`SourceStatistics` as it is stored. `shares` are its fractions, and `priors` holds `shares` or `areas`."""

    brightness: list[float] | None = None
    shares: list[float] | None = None
    areas: list[float] | None = None
    priors: dict[str, list[float]] = {}

    @classmethod
    def from_statistics(cls, statistics: SourceStatistics) -> Self:
        priors = {"shares": statistics.prior_fractions, "areas": statistics.prior_areas}
        return cls.model_validate(
            {
                "brightness": statistics.brightness,
                "shares": statistics.fractions,
                "areas": statistics.areas,
                "priors": {unit: values for unit, values in priors.items() if values},
            }
        )

    def to_statistics(self) -> SourceStatistics:
        return SourceStatistics(
            brightness=_to_tuple(self.brightness),
            fractions=_to_tuple(self.shares),
            areas=_to_tuple(self.areas),
            prior_fractions=_to_tuple(self.priors.get("shares")),
            prior_areas=_to_tuple(self.priors.get("areas")),
        )


class ModelDescription(_Entry):
    """The part of `configs/model.json` that all site states share. `ModelSpec` explains the fields that it also has.

    Attributes:
        classes: the names of the foreground classes.
        class_values: the mask value of each class, or None if the values are 1 to K.
        label_map: how the source's label values were mapped to the classes.
        has_background_channel: the network has sigmoid channels, of which the first is the background and is dropped.
        flips: the spatial axes that may be mirrored.
    """

    task: str
    preset: str
    recipe: str
    classes: list[str] = Field(min_length=1)
    class_values: list[int] | None = None
    label_map: Any = None
    spatial_dims: int
    in_channels: int
    activation: Activation
    region_order: list[int] | None = None
    has_background_channel: bool = False
    patch_size: list[int | None]
    intensity_range: IntensityRange
    flips: list[int]
    summary: SourceSummary = SourceSummary()

    def to_spec(self, size: Any) -> ModelSpec:
        """Return the model's spec. `size` is the item of that name in `inference.json`."""
        resizes_slices = self.spatial_dims == 2 and self.intensity_range == "unit"
        return ModelSpec(
            spatial_dims=self.spatial_dims,
            in_channels=self.in_channels,
            class_names=tuple(self.classes),
            activation=self.activation,
            region_order=_to_tuple(self.region_order),
            patch_size=tuple(self.patch_size),
            inference_size=size if resizes_slices else None,
            intensity_range=self.intensity_range,
            flip_axes=tuple(self.flips),
            allows_translator=self.preset != IMPORTED,
            source_statistics=self.summary.to_statistics(),
        )

    @model_validator(mode="after")
    def _validate_class_values(self) -> Self:
        values = self.class_values
        if values is not None and not len(values) == len(set(values)) == len(self.classes):
            raise ValueError(f"class_values must hold one distinct value for each of {self.classes}, not {values}")
        return self


class ModelMetadata(ModelDescription):
    """The content of `configs/model.json`.

    Attributes:
        job: the fingerprint of the run that wrote the directory.
        own_bundle: whether the directory's own `adapt.json` is used instead of the package's.
        sites: the states, oldest first. The first is the source's.
    """

    format_version: Literal[4]
    job: str
    own_bundle: bool
    parts: AuxiliaryModule | None = None
    classifier: AuxiliaryModule | None = None
    sites: list[SiteMetadata] = Field(min_length=1)


def _to_tuple[T](values: list[T] | None) -> tuple[T, ...] | None:
    return None if values is None else tuple(values)


def parse_metadata(record: dict[str, Any], path: object) -> ModelMetadata:
    """Validate a record of the current format. `path` names its file in the `InputError` for an invalid record."""
    try:
        return ModelMetadata.model_validate(record)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
        raise InputError(f"{path}: is not valid. {'; '.join(problems)}.") from error
