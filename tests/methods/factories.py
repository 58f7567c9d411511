"""Tiny models, scans and runs of any method, in 2D and 3D."""

import copy
from dataclasses import replace

import torch
from monai.networks.nets import UNet

import clms_monai
from clms_monai.data.scan import Scan, to_slice_major
from clms_monai.engine.running import RunSettings, create_sampler, create_trainer
from clms_monai.engine.trainer import Handler
from clms_monai.methods import METHODS, get_method_class
from clms_monai.methods.base import Context
from clms_monai.models.inferers import SliceWindowInferer, VolumeWindowInferer
from clms_monai.models.model import SegmentationModel
from clms_monai.models.spec import ModelSpec, SourceStatistics
from clms_monai.networks.norms import reestimate_batch_norm
from clms_monai.selection.judge import Judge
from clms_monai.transforms.class_maps import to_foreground_masks

CPU = torch.device("cpu")
SIDE = 32
SLICE_COUNT = 4
METHODS_3D = [name for name in METHODS if 3 in get_method_class(name).requirements.spatial_dims]


def create_scans(class_count=1, scan_count=2, seed=0):
    """Labelled scans in which each class is a brighter bar, absent from the first slice."""
    rng = torch.Generator().manual_seed(seed)
    label = torch.zeros(1, SIDE, SIDE, SLICE_COUNT, dtype=torch.uint8)
    for class_index in range(1, class_count + 1):
        label[:, 8:24, 6 * class_index : 6 * class_index + 6, 1:] = class_index
    scans = []
    for index in range(scan_count):
        image = (label / class_count - 0.5 + 0.2 * torch.randn(label.shape, generator=rng)).clamp(-1, 1)
        scans.append(Scan(str(index), to_slice_major(image.half()), to_slice_major(label), pixel_area=1.0))
    return scans


def create_model(class_count=1, spatial_dims=2, network=None):
    torch.manual_seed(0)
    out_channels = 1 if class_count == 1 else class_count + 1
    image = create_scans(class_count)[0].image.float()
    if network is None and spatial_dims == 2:
        network = clms_monai.PyramidNet(in_channels=1, out_channels=out_channels, stages=2, width=8)
        network.head.bias.data.zero_()  # so that every class is predicted somewhere
        reestimate_batch_norm(network, [image.movedim(-1, 0)])
    elif network is None:
        network = UNet(3, 1, out_channels, (4, 4, 4), ((2, 2, 1), 2), norm="batch")
        reestimate_batch_norm(network, [image[None]])
    patch_size = (SIDE, SIDE, SLICE_COUNT)[:spatial_dims]
    spec = ModelSpec(
        spatial_dims=spatial_dims,
        in_channels=1,
        class_names=tuple("abc"[:class_count]),
        activation="sigmoid" if class_count == 1 else "softmax",
        patch_size=patch_size,
        intensity_range="unit",
        flip_axes=(1,),
        source_statistics=SourceStatistics(
            brightness=(0.4,), fractions=(0.1,) * class_count, areas=(96.0,) * class_count
        ),
    )
    inferer = SliceWindowInferer(roi_size=SIDE) if spatial_dims == 2 else VolumeWindowInferer(roi_size=patch_size)
    return SegmentationModel(network, spec, inferer=inferer).eval()


def create_method(name, spatial_dims=2, **settings):
    small_settings = {
        "fsm": {"inversion_steps": 1},
        "adaptsegnet": {"discriminator_width": 4},
        "pafa_cl": {"queue": 50},
        "clms": {"patch_size": 16},
    }
    for key in ("to_canonical", "to_target"):
        small_settings["clms"][key] = clms_monai.Generator(channels=1, widths=[4, 4], spatial_dims=spatial_dims)
    return get_method_class(name)(**{"steps": 2, "batch_size": 2, **small_settings.get(name, {}), **settings})


def prepare_run(name, class_count=1, spatial_dims=2, *, device=CPU, handlers=(), distributed=False, **settings):
    """Return the unadapted network, and a trainer that is given only what the method requires."""
    model = create_model(class_count, spatial_dims, settings.pop("network", None))
    method = create_method(name, spatial_dims, **settings)
    requirements = method.requirements
    requirements.validate_model(model, name)
    parts = clms_monai.ShapeParts(channels=1, classes=class_count, grid=[4, 8, 8], widths=[2, 2])
    scans = create_scans(class_count, scan_count=1 if requirements.per_scan else 2)
    for scan in scans:
        if requirements.tags:
            scan.tags = to_foreground_masks(scan.label[0], class_count).any(dim=(1, 2)).T
        if requirements.labels != "required":
            scan.label = None
    model.to(device)
    sampler = create_sampler(model.spec, scans, device)
    context = Context(
        initial_model=copy.deepcopy(model),
        scans=sampler,
        validator=Judge().create_validator(model, sampler, max_windows=8, use_labels=False),
        parts=parts.to(device),
    )
    if requirements.source:
        context = replace(context, source=sampler.replace(scans=create_scans(class_count, seed=1)))
    run_settings = RunSettings(device=device, handlers=handlers, distributed=distributed)
    return model.network, create_trainer(method, context, run_settings)


class StateRecorder(Handler):
    """Copies the trainer's state after each step."""

    def __init__(self):
        self.states = []

    def on_step(self, trainer):
        self.states.append(copy.deepcopy(trainer.state_dict()))


def find_changed_keys(before, after):
    after_state = after.state_dict()
    return {key for key, value in before.state_dict().items() if not torch.equal(value, after_state[key])}


def get_losses(trainer):
    return [value for row in trainer.read_history() for value in row.values() if isinstance(value, float)]
