"""The parts of `plans.json` that prediction uses. Plans name code to import, so every name is allow-listed."""

import copy
import warnings
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from clms_monai.errors import InputError
from clms_monai.interop.nnunet.library import import_nnunet

RESAMPLING_MODULES = {
    "resample_data_or_seg_to_shape": "preprocessing.resampling.default_resampling",
    "resample_torch_fornnunet": "preprocessing.resampling.resample_torch",
    "no_resampling_hack": "preprocessing.resampling.no_resampling",
}
LAYER_ARGUMENTS = ("conv_op", "norm_op", "dropout_op", "nonlin")
_CT_PROPERTIES = ("mean", "std", "percentile_00_5", "percentile_99_5")
_NETWORK_PACKAGE = "dynamic_network_architectures.architectures."


def _strip_module(package: str) -> BeforeValidator:
    """Reduce the dotted name of a class in `package` to the class name. Its module differs between versions."""
    return BeforeValidator(lambda name: name.rpartition(".")[2] if str(name).startswith(package) else name)


def _validate_permutation(axes: list[int]) -> list[int]:
    if sorted(axes) != [0, 1, 2]:
        raise ValueError("expected a permutation of 0, 1 and 2")
    return axes


_TORCH_LAYER = _strip_module("torch.nn.")
type NetworkName = Annotated[Literal["PlainConvUNet", "ResidualEncoderUNet"], _strip_module(_NETWORK_PACKAGE)]
type NormName = Literal["InstanceNorm2d", "InstanceNorm3d", "BatchNorm2d", "BatchNorm3d"]
type ActivationName = Literal["LeakyReLU", "ReLU", "PReLU", "ELU", "GELU", "SiLU", "Mish"]
type ResamplerName = Literal["resample_data_or_seg_to_shape", "resample_torch_fornnunet", "no_resampling_hack"]
type LayerOptions = dict[Annotated[str, Field(pattern=r"^[a-z][a-z_]*$")], bool | int | FiniteFloat | None]
type PerStage[T] = T | list[T]
type ReaderName = Literal[
    "SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient", "NaturalImage2DIO", "Tiff3DIO"
]
type NormalizationName = Literal[
    "ZScoreNormalization", "CTNormalization", "NoNormalization", "RescaleTo01Normalization", "RGBTo01Normalization"
]


class NetworkArguments(BaseModel):
    """The constructor arguments of a network, with each layer type as the name of a class in `torch.nn`."""

    model_config = ConfigDict(extra="forbid")

    n_stages: PositiveInt
    features_per_stage: PerStage[PositiveInt]
    kernel_sizes: PerStage[PerStage[PositiveInt]]
    strides: PerStage[PerStage[PositiveInt]]
    n_conv_per_stage: PerStage[PositiveInt] | None = None
    n_blocks_per_stage: PerStage[PositiveInt] | None = None
    n_conv_per_stage_decoder: PerStage[PositiveInt]
    bottleneck_channels: PerStage[PositiveInt] | None = None
    stem_channels: PositiveInt | None = None
    conv_bias: bool = False
    nonlin_first: bool = False
    deep_supervision: bool = False
    conv_op: Annotated[Literal["Conv2d", "Conv3d"], _TORCH_LAYER]
    norm_op: Annotated[NormName, _TORCH_LAYER] | None = None
    dropout_op: Annotated[Literal["Dropout", "Dropout2d", "Dropout3d"], _TORCH_LAYER] | None = None
    nonlin: Annotated[ActivationName, _TORCH_LAYER] | None = None
    norm_op_kwargs: LayerOptions | None = None
    dropout_op_kwargs: LayerOptions | None = None
    nonlin_kwargs: LayerOptions | None = None


class Architecture(BaseModel):
    network_class_name: NetworkName
    arch_kwargs: NetworkArguments


class ResamplerArguments(BaseModel):
    """The arguments of a resampling function. Those that only select a device or a thread count are dropped."""

    is_seg: bool = False
    order: int = Field(3, ge=0, le=5)
    order_z: int = Field(0, ge=0, le=5)
    force_separate_z: bool | None = None
    separate_z_anisotropy_threshold: PositiveFloat = 3
    memefficient_seg_resampling: bool = False
    mode: Literal["linear", "nearest", "nearest-exact"] = "linear"
    aniso_axis_mode: Literal["linear", "nearest", "nearest-exact"] = "nearest-exact"


class Configuration(BaseModel):
    """One configuration, with inheritance resolved, in nnU-Net's axis order."""

    preprocessor_name: Literal["DefaultPreprocessor"]
    patch_size: list[PositiveInt] = Field(min_length=2, max_length=3)
    spacing: list[Annotated[FiniteFloat, Field(gt=0)]]
    normalization_schemes: list[NormalizationName] = Field(min_length=1)
    use_mask_for_norm: list[bool]
    resampling_fn_data: ResamplerName
    resampling_fn_seg: ResamplerName
    resampling_fn_probabilities: ResamplerName
    resampling_fn_data_kwargs: ResamplerArguments
    resampling_fn_seg_kwargs: ResamplerArguments
    resampling_fn_probabilities_kwargs: ResamplerArguments
    architecture: Architecture

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        convolution = self.architecture.arch_kwargs.conv_op
        if len(self.spacing) != len(self.patch_size) or convolution != f"Conv{len(self.patch_size)}d":
            raise ValueError(f"spacing={self.spacing}, patch_size={self.patch_size} and {convolution} do not match")
        if len(self.use_mask_for_norm) != len(self.normalization_schemes):
            raise ValueError("use_mask_for_norm and normalization_schemes must have the same length")
        arguments = self.resampling_fn_probabilities_kwargs
        uses_splines = self.resampling_fn_probabilities == "resample_data_or_seg_to_shape"
        if uses_splines and max(arguments.order, arguments.order_z) > 1:
            raise ValueError("resampling_fn_probabilities_kwargs: an order above 1 is not supported")
        return self


class Plans(BaseModel):
    """The top-level entries of the plans, and the one configuration that was trained."""

    image_reader_writer: ReaderName
    transpose_forward: Annotated[list[int], AfterValidator(_validate_permutation)]
    label_manager: Literal["LabelManager"] = "LabelManager"
    intensity_properties: dict[str, dict[str, float]] = Field(
        validation_alias=AliasChoices(
            "foreground_intensity_properties_per_channel", "foreground_intensity_properties_by_modality"
        )
    )
    configuration: Configuration

    def get_ct_properties(self, channel: int) -> dict[str, float]:
        """Return the statistics with which `CTNormalization` scales `channel`."""
        properties = self.intensity_properties.get(str(channel), {})
        if missing_keys := [key for key in _CT_PROPERTIES if key not in properties]:
            raise InputError(f"the intensity properties of channel {channel} lack {', '.join(missing_keys)}.")
        return {key: properties[key] for key in _CT_PROPERTIES}


def parse_plans(plans: dict[str, Any], configuration_name: str) -> Plans:
    """Validate the content of `plans.json`, of any nnU-Net v2 version, for one of its configurations."""
    manager = import_nnunet("utilities.plans_handling.plans_handler").PlansManager(copy.deepcopy(plans))
    try:
        with warnings.catch_warnings(action="ignore"):  # nnU-Net warns that it converts old plans
            configuration = manager.get_configuration(configuration_name).configuration
    except KeyError as error:
        raise InputError(f"lacks the entry {error}.") from error
    except (RuntimeError, ValueError, TypeError, AttributeError, AssertionError) as error:
        raise InputError(f"the configuration {configuration_name} cannot be read. {error}") from error
    if previous_stage := configuration.get("previous_stage"):
        raise InputError(
            f"the configuration {configuration_name} is a cascade, which is not supported. "
            f"Give the directory of its first stage, {previous_stage}, or of 3d_fullres."
        )
    try:
        return Plans.model_validate({**plans, "configuration": configuration})
    except ValidationError as error:
        raise InputError(f"is not supported. {format_validation_error(error)}") from error


def format_validation_error(error: ValidationError) -> str:
    """Describe the first problem, with its key and any scalar value."""
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    value = "" if isinstance(problem["input"], dict) else f", got {problem['input']!r:.200}"
    return f"{key}: {problem['msg']}{value}."
