"""Everything that differs between the shipped bundles. Values that start with `$` or `@` are MONAI config syntax."""

from dataclasses import dataclass, field
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The sizes of source training. `network` is a `_target_` component without its channel counts."""

    description: str
    network: Config
    size: int
    window: int
    batch_size: int
    lr: float
    steps: int | None = None
    epochs: int | None = None
    classifier: Config | None = None


@dataclass(frozen=True, kw_only=True)
class Task:
    """A row of the task table.

    Attributes:
        title, subject, notes: text for the bundle's README and metadata.
        is_volumetric: whether the scans are volumes. Otherwise they are 2D colour images.
        input_channels: the names of the image's channels.
        repeats_grey_channel: whether the networks take a grey image as three equal channels.
        flips: the in-plane axes that training and prediction may mirror.
        ct_window: the lower and upper bound, in Hounsfield units, to which CT is clipped.
        size_priors: the class sizes that Bateson et al. publish. The `paper` recipe of such a task follows that paper.
        paper_spacing: the pixel size of the `paper` recipe. With None, slices are resized to the network's size.
        extra_items: further items of train.json.
    """

    title: str
    subject: str
    notes: str
    modality: str
    classes: list[str]
    input_channels: list[str]
    presets: dict[str, Preset]
    flips: list[int]
    is_volumetric: bool
    repeats_grey_channel: bool = False
    smooths_slices: bool = False
    keeps_main_component: bool = False
    plane: str = "axial"
    evaluation_plane: str = "axial"
    label_map: str | None = None
    ct_window: tuple[int, int] | None = None
    degrees: int = 15
    zoom: float = 1.2
    chunk: int | str = 8
    adaptation_epochs: int = 50
    size_priors: Config | None = None
    paper_spacing: str | None = None
    first_version: str = "0.1.0"
    extra_items: Config = field(default_factory=dict)


def _create_compact_preset(*, stages: int, size: int, steps: int, lr: float, **further: Any) -> Preset:
    backbone = "ResNet-18" if stages == 4 else f"{stages} stages of ResNet-18"
    return Preset(
        description=f"{backbone} with a pyramid decoder, {size}×{size}, trained on 128×128 windows",
        network={
            "_target_": "clms_monai.PyramidNet",
            "backbone": "resnet18",
            "backbone_variant": "timm",
            "stages": stages,
        },
        size=size,
        window=128,
        steps=steps,
        batch_size=8,
        lr=lr,
        **further,
    )


_DEEPLAB = Preset(
    description="DeepLab-v2, ResNet-101, 384×384",
    network={"_target_": "clms_monai.DeepLabV2", "backbone": "resnet101", "backbone_variant": "timm"},
    size=384,
    window=384,
    epochs=150,
    batch_size=24,
    lr=1e-3,
)
_BATESON_UNET = Preset(
    description="Bateson's U-Net, 256×256",
    network={"_target_": "clms_monai.BatesonUNet", "widths": [32, 64, 128, 256]},
    size=256,
    window=256,
    epochs=100,
    batch_size=24,
    lr=5e-4,
)
_RESUNET = Preset(
    description="ResUNet, 512×512",
    network={"_target_": "clms_monai.ResUNet", "widths": [64, 128, 256, 512]},
    size=512,
    window=512,
    epochs=30,
    batch_size=18,
    lr=1e-3,
    classifier={"stages": 4, "window": 512, "steps": 3000, "batch_size": 16},
)
_RGB = ["red", "green", "blue"]
_HEART_CLASSES = ["myocardium", "left_atrium", "left_ventricle", "aorta"]

TASKS = {
    "prostate": Task(
        title="Prostate in T2 MRI",
        subject="the prostate in T2 MRI",
        notes="Volumes are cut into slices in their plane of acquisition. Predictions average the left-right flip and\n"
        "keep one connected component.",
        modality="MR",
        classes=["prostate"],
        input_channels=["T2"],
        presets={"full": _DEEPLAB, "compact": _create_compact_preset(stages=4, size=160, steps=600, lr=3e-4)},
        flips=[1],
        is_volumetric=True,
        repeats_grey_channel=True,
        smooths_slices=True,
        keeps_main_component=True,
    ),
    "polyp": Task(
        title="Polyps in colonoscopy",
        subject="polyps in colonoscopy images",
        notes="Colour images are resized to the network's size. Predictions average four flips and keep every\n"
        "connected component.",
        modality="ES",
        classes=["polyp"],
        input_channels=_RGB,
        presets={"full": _DEEPLAB, "compact": _create_compact_preset(stages=4, size=160, steps=800, lr=6e-4)},
        flips=[0, 1],
        is_volumetric=False,
        degrees=180,
        zoom=1.4,
        adaptation_epochs=100,
    ),
    "fundus": Task(
        title="Retinal vessels in fundus photographs",
        subject="retinal vessels in fundus photographs",
        notes="Colour images are resized to the network's size. Predictions average four flips and keep every\n"
        "connected component. With a `plus` column in the manifest, training adds a Plus-disease classifier, and\n"
        "prediction writes `plus.csv`. It is not for diagnosis.",
        modality="OP",
        classes=["vessel"],
        input_channels=_RGB,
        presets={
            "full": _RESUNET,
            "compact": _create_compact_preset(
                stages=2,
                size=448,
                steps=700,
                lr=2e-3,
                classifier={"stages": 2, "window": 224, "steps": 120, "batch_size": 8},
            ),
        },
        flips=[0, 1],
        is_volumetric=False,
        degrees=180,
        zoom=1.4,
        chunk="$max(1, 4 * 512**2 // @preset_def::window**2)",
        adaptation_epochs=150,
    ),
    "spine": Task(
        title="Intervertebral discs in MRI",
        subject="intervertebral discs in MRI",
        notes="Volumes are always cut into axial slices. Predictions average the left-right flip and keep every\n"
        "connected component.",
        modality="MR",
        classes=["disc"],
        input_channels=["image"],
        presets={"full": _BATESON_UNET, "compact": _create_compact_preset(stages=3, size=160, steps=600, lr=1e-3)},
        flips=[1],
        is_volumetric=True,
        smooths_slices=True,
        plane="always_axial",
        ct_window=(-200, 1000),
        size_priors={"areas": {"disc": 1448}},
        paper_spacing="$@cohort.spacing_to_fill(@size, @plane) if @data else 1.25",
        first_version="0.3.0",
    ),
    "cardiac": Task(
        title="Four heart structures in MRI and CT",
        subject="four heart structures in MRI and CT",
        notes="CT is windowed, and MMWHS's label values are mapped to myocardium, left atrium, left ventricle and\n"
        "aorta. Nothing is flipped. Predictions keep one connected component of each class.",
        modality="MR or CT",
        classes=_HEART_CLASSES,
        input_channels=["image"],
        presets={"full": _BATESON_UNET, "compact": _create_compact_preset(stages=3, size=192, steps=600, lr=1e-3)},
        flips=[],
        is_volumetric=True,
        keeps_main_component=True,
        plane="$'always_coronal' if @whole_heart else 'axial'",
        evaluation_plane="coronal",
        label_map="$@mmwhs if @whole_heart else None",
        ct_window=(-200, 700),
        degrees=30,
        size_priors={"shares": dict(zip(_HEART_CLASSES, [0.0676, 0.0762, 0.0685, 0.0565], strict=True))},
        first_version="0.3.0",
        extra_items={
            "whole_heart": f"$list(@classes) == {_HEART_CLASSES}",
            "mmwhs": {"205": 1, "420": 2, "421": 2, "500": 3, "820": 4, "550": 0, "600": 0, "850": 0},
        },
    ),
}
