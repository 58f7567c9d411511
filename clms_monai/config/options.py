"""The options of each command. Flags, help, validation and config keys all follow from these models.

This module does not import torch, so that `clms --help` is quick.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from clms_monai.config.values import (
    Areas,
    Boolean,
    BooleanOrPath,
    Count,
    CountOrNames,
    Fraction,
    Names,
    Port,
    Seed,
    Seeds,
    SpatialDims,
    Text,
    UserPath,
    UserPaths,
)
from clms_monai.errors import InputError, create_unknown_name_error


def declare_option(description: str, metavar: str | None = None, default: Any = ...) -> Any:
    """Return a field with help text and a command-line placeholder. Without `default`, the option is required."""
    return Field(default, description=description, title=metavar)


class Options(BaseModel):
    """The base class of a command's options. The first line of a subclass's docstring is the command's help.

    Attributes:
        config_name: the file in a bundle's `configs/` that the command runs, if any.
        is_distributed: whether the processes of `torchrun` share the command's work.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    config_name: ClassVar[str | None] = None
    is_distributed: ClassVar[bool] = False

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate and convert `values`, where None means not given. Raises `InputError` for the first problem."""
        for name in values:
            if name not in cls.model_fields:
                raise create_unknown_name_error("option", name, list(cls.model_fields))
        given = {name: value for name, value in values.items() if value is not None}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            raise _create_value_error(name, given.get(name), error) from None

    @classmethod
    def parse_value(cls, name: str, value: Any) -> Any:
        """Validate and convert the value of one option. None stays None."""
        if value is None:
            return None
        field = cls.model_fields[name]
        try:
            return TypeAdapter(field.rebuild_annotation()).validate_python(value)
        except ValidationError as error:
            raise _create_value_error(name, value, error) from None

    def get_given_values(self) -> dict[str, Any]:
        """Return the options that the caller set, by name."""
        return {name: value for name, value in self if name in self.model_fields_set}


def _create_value_error(name: str, value: Any, error: ValidationError) -> InputError:
    detail = error.errors()[0]
    if detail["type"] == "missing":
        return InputError(f"{name}: is required.")
    requirement = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return InputError(f"{name}: {requirement}, not {value!r}.")


def _declare_help(description: str, metavar: str | None = None) -> Any:
    return Field(description=description, title=metavar)


Model = Annotated[UserPath, _declare_help("a model directory", "DIR")]
AnyModel = Annotated[
    UserPath, _declare_help("a model directory, an nnU-Net results directory or a MONAI bundle", "DIR")
]
Data = Annotated[UserPath, _declare_help("a manifest, a directory of scans, or one scan")]
Output = Annotated[UserPath, _declare_help("the directory to write; other results in it are never overwritten", "DIR")]
Site = Annotated[Text | None, _declare_help("selects manifest rows by their site column; without one, names the site")]
Split = Annotated[Text | None, _declare_help("use only this split of the manifest, such as test")]
Series = Annotated[Text | None, _declare_help("selects a DICOM series by description, number or UID")]
Classes = Annotated[Names | None, _declare_help("names of the label values 1, 2, 3 and so on", "a,b,c")]
LabelMap = Annotated[Any, _declare_help("merges or renumbers the label values, such as 1:1,2:1", "MAP")]
Steps = Annotated[Count | None, _declare_help("the number of training steps (default: the preset's or method's)", "N")]
BatchSize = Annotated[Count | None, _declare_help("the number of slices or patches in a batch", "N")]
RandomSeed = Annotated[Seed, _declare_help("the same seed gives the same result on a CPU", "N")]
Device = Annotated[Text | None, _declare_help("cpu, cuda or cuda:N (default: cuda if it is available)")]
Report = Annotated[Boolean, _declare_help("write the HTML report")]


class DemoOptions(Options):
    """Train, adapt and score on generated phantoms, offline."""

    task: Text = declare_option("prostate, polyp, fundus, spine or cardiac", default="prostate")
    output: UserPath | None = declare_option("the directory to write (default: a new one here)", "DIR", None)
    seed: RandomSeed = 0
    device: Device = None


class CheckOptions(Options):
    """Read all the data, and report every problem."""

    data: Data
    output: UserPath | None = declare_option("write tables and contact sheets to this directory", "DIR", None)
    site: Site = None
    split: Split = None
    series: Series = None
    classes: CountOrNames | None = declare_option("the foreground classes: their names or number", "a,b,c|N", None)
    label_map: LabelMap = None
    manifest: UserPath | None = declare_option("write a manifest of the cases to this file", "FILE", None)
    test_fraction: Fraction = declare_option("the fraction of patients in that manifest's test split", "F", 0.2)
    seed: RandomSeed = 0


class TrainingRunOptions(Options):
    """The options of every command that trains a network."""

    is_distributed = True

    data: Data
    output: Output
    site: Site = None
    series: Series = None
    label_map: LabelMap = None
    steps: Steps = None
    batch_size: BatchSize = None
    seed: RandomSeed = 0
    device: Device = None
    tensorboard: Boolean = declare_option("write TensorBoard curves to OUTPUT.run/tensorboard", default=False)


class TrainOptions(TrainingRunOptions):
    """Train a model on labelled scans."""

    config_name = "train.json"

    task: Text = declare_option("prostate, polyp, fundus, spine or cardiac; or the directory of your own bundle")
    preset: Text = declare_option("full: the paper's sizes, for a GPU; compact: minutes on a CPU", default="full")
    recipe: Text = declare_option(
        "robust: one pixel size and appearance augmentation; paper: as published", default="robust"
    )
    spatial_dims: SpatialDims = declare_option("2: a network for slices; 3: a network for volumes", "2|3", 2)
    pretrained: BooleanOrPath = declare_option(
        "start from ImageNet weights: true (downloads them), false, or a file", "true|false|FILE", True
    )
    classes: Classes = None


class MethodInputOptions(Options):
    """The options that give an adaptation method more than the target site's scans."""

    auxiliary: UserPath | None = declare_option("unlabelled scans from other sites, for replay", "DATA", None)
    source_data: UserPath | None = declare_option(
        "labelled scans of the source site, for the methods that need them", "DATA", None
    )
    source_site: Text | None = declare_option(
        "selects the rows of --source_data (default: the model's source site)", default=None
    )
    priors: Areas | None = declare_option(
        "each class's typical area in a slice, in square millimetres (default: the source's mean)", "A,B", None
    )
    derive_tags: Boolean = declare_option("derive slice tags from the labels; tags are weak labels", default=False)


class AdaptOptions(MethodInputOptions, TrainingRunOptions):
    """Adapt a model to a site's unlabelled scans."""

    config_name = "adapt.json"

    model: AnyModel
    method: Text = declare_option("clms_plus, clms (as published), or another of docs/methods.md", default="clms_plus")
    judge: Boolean | None = declare_option(
        "let the label-free judge select the result (default: only for clms_plus)", default=None
    )
    corrections: UserPath | None = declare_option(
        "a directory of corrected masks, named after their cases", "DIR", None
    )
    report: Report = True


class PredictOptions(Options):
    """Segment scans, measure the masks, and list the ones to review first."""

    config_name = "inference.json"
    is_distributed = True

    model: AnyModel
    data: Data
    output: Output
    site: Site = None
    split: Split = None
    series: Series = None
    state: Text | None = declare_option(
        "use this site's state for every scan; 'latest' is the newest weights alone", "SITE", None
    )
    format: Text | None = declare_option(
        "nifti, nrrd or dicom-seg (default: NIfTI for volumes, PNG for 2D images)", default=None
    )
    probabilities: Boolean = declare_option("also write each class's probability", default=False)
    review: Boolean = declare_option("rate each mask, which takes one more pass", default=True)
    report: Report = True
    batch_size: BatchSize = None
    device: Device = None


class ClassifyOptions(PredictOptions):
    """Segment fundus images, and give each a probability of Plus disease."""


class EvaluateOptions(Options):
    """Score masks against labels, and Plus probabilities against a plus column."""

    config_name = "evaluate.json"

    predictions: UserPaths = declare_option("directories of masks; with several, the first is the baseline", "DIR")
    data: Data
    output: Output
    site: Site = None
    split: Split = None
    series: Series = None
    classes: Classes = None
    label_map: LabelMap = None
    prediction_map: Any = declare_option("the same as --label_map, for masks from other tools", "MAP", None)
    names: Names | None = declare_option("a name for each directory of predictions", "a,b", None)
    plane: Text = declare_option(
        "axial, coronal or sagittal: the slices of a scan that does not show its own plane", default="axial"
    )
    all_pairs: Boolean = declare_option("test every pair of models, not only each against the first", default=False)
    report: Report = True
    seed: RandomSeed = 0
    device: Device = None


class CompareOptions(MethodInputOptions):
    """Run methods on sites, and put their results in one table."""

    output: Output
    experiment: UserPath | None = declare_option(
        "a JSON file that lists the runs; other options override it", "FILE", None
    )
    model: UserPath | None = declare_option("the model directory to adapt", "DIR", None)
    data: UserPath | None = declare_option("a manifest or directory with the sites' scans", default=None)
    methods: Names | None = declare_option("the methods to compare", "a,b", None)
    sites: Names | None = declare_option(
        "the target sites (default: all for which the model has no state)", "a,b", None
    )
    seeds: Seeds = declare_option("the seeds to run", "0,1", [0])
    label_map: LabelMap = None
    steps: Steps = None
    batch_size: BatchSize = None
    device: Device = None
    report: Report = True


class ImportOptions(Options):
    """Make a model directory from nnU-Net results, a third-party MONAI bundle or a weights file."""

    model: UserPath = declare_option("an nnU-Net results directory, a MONAI bundle or a weights file", "PATH")
    output: Output
    folds: Names | None = declare_option(
        "the nnU-Net folds to average, or all for fold_all (default: every numbered fold)", "0,1", None
    )
    base_trainer: Text | None = declare_option(
        "for a custom nnU-Net trainer: the standard trainer that builds the same network", "NAME", None
    )
    config: UserPath | None = declare_option(
        "a MONAI config with network_def (default: the bundle's inference config)", "FILE", None
    )
    weights: UserPath | None = declare_option(
        "the bundle's weights (default: those that its config loads, else models/model.pt)", "FILE", None
    )
    task: Text | None = declare_option("the task whose paper recipe the model was trained with", default=None)
    size: Count | None = declare_option("with --task: the side length to which slices were resized", "N", None)
    classes: Classes = None
    site: Text | None = declare_option("the name of the site that trained the model (default: source)", default=None)


class EquipOptions(TrainingRunOptions):
    """At the source, add to a model the parts that the method tta needs."""

    model: Model


class ExportOptions(Options):
    """Write one site's model for nnU-Net, MONAI or other programs."""

    model: Model
    output: Output
    site: Text | None = declare_option("the site whose state is exported (default: the newest)", default=None)
    format: Text | None = declare_option(
        "nnunet for a results directory, or bundle for a MONAI bundle (default: TorchScript and ONNX)", default=None
    )


class ServeOptions(Options):
    """Serve a model to 3D Slicer through MONAI Label."""

    model: Model
    studies: UserPath = declare_option("the directory of scans to serve", "DIR")
    site: Site = None
    port: Port = declare_option("the port on 127.0.0.1", "N", 8000)
    device: Device = None


COMMAND_OPTIONS: dict[str, type[Options]] = {
    "demo": DemoOptions,
    "check": CheckOptions,
    "train": TrainOptions,
    "adapt": AdaptOptions,
    "predict": PredictOptions,
    "classify": ClassifyOptions,
    "evaluate": EvaluateOptions,
    "compare": CompareOptions,
    "import": ImportOptions,
    "equip": EquipOptions,
    "export": ExportOptions,
    "serve": ServeOptions,
}
