"""Source-free domain adaptation of medical image segmentation models, on MONAI.

Configs and programs name everything as `clms_monai.<Name>`. Each module is imported only when it is first needed.
"""

from importlib import import_module
from typing import Any

from clms_monai.methods import METHODS

__version__ = "0.4.0"

_PUBLIC_NAMES = {
    "workflows.adapt": ["Adaptation"],
    "config.commands": [
        "adapt",
        "check",
        "classify",
        "equip",
        "evaluate",
        "export",
        "import_model",
        "load_model",
        "predict",
        "train",
    ],
    "workflows.classifier": ["ClassifierTraining"],
    "workflows.cohort": ["Cohort"],
    "demonstration": ["demo"],
    "workflows.runner": ["Runner"],
    "bundle.model_folder": ["ModelFolder"],
    "workflows.predict": ["Prediction"],
    "config.stored_config": ["export_config", "find_running_config", "prepare_bundle"],
    "workflows.train": ["SourceTraining"],
    "comparison": ["compare"],
    "selection.judge": ["Judge"],
    "errors": ["InputError", "NotApplicableError"],
    "evaluation": ["VolumeMetrics"],
    "workflows.evaluate": ["Evaluation"],
    "interop.monai_bundle.components": ["ImportedInferer", "ImportedPostprocessing", "ImportedPreprocessing"],
    "interop.nnunet.inferer": ["NnunetInferer"],
    "interop.nnunet.network": ["create_nnunet_network"],
    "interop.nnunet.postprocessing": ["NnunetPostprocessing"],
    "interop.nnunet.preprocessing": ["NnunetPreprocessing"],
    "models.ensemble": ["Ensemble"],
    "models.inferers": ["SliceWindowInferer", "VolumeWindowInferer"],
    "models.model": ["SegmentationModel"],
    "models.spec": ["ModelSpec"],
    "api": ["adapt_model", "train_model"],
    "engine.adaptation": ["AdaptationResult"],
    "transforms.postprocess": ["KeepMainComponentd", "MostLikelyClassd", "SmoothSlicesd"],
    "io": ["read_image"],
    "server.main": ["serve"],
    "losses.class_ratio": ["ClassRatioLoss"],
    "losses.distillation": ["DistillationLoss"],
    "losses.entropy": ["EntropyLoss"],
    "losses.gated_crf": ["GatedCRFLoss"],
    "losses.consistency": ["ConsistencyLoss"],
    "losses.style": ["StyleAlignmentLoss"],
    "losses.total_variation": ["SignAwareTotalVariation"],
    **{f"methods.{name}": [class_name] for name, class_name in METHODS.items()},
    "methods.base": ["Context", "Method", "Requirements", "Stage", "Update"],
    "methods.fine_tuning": ["FineTuning"],
    "methods.tta_parts": ["ShapeParts"],
    "transforms.class_maps": ["foreground_probabilities"],
    "networks.bateson_unet": ["BatesonUNet"],
    "networks.classifier": ["MaskClassifier"],
    "networks.deeplab": ["DeepLabV2"],
    "models.intensity": ["Remapped"],
    "networks.generator": ["Generator"],
    "networks.imagenet": ["load_imagenet_weights"],
    "networks.pyramid": ["PyramidNet"],
    "networks.resunet": ["ResUNet"],
    "networks.tone": ["ToneTranslator"],
    "runtime.distributed": ["join_processes", "leave_processes"],
    "transforms.augment": ["RandomAppearance", "RandomGeometry"],
    "transforms.load": ["LoadScand"],
    "transforms.orient": ["OrientSlicesd"],
    "transforms.resample": ["CropPaddingd", "ResampleSlicesd", "ResampleVolumed"],
    "data.planning": ["plan_topology"],
    "transforms.scale": ["ScaleSlicesd"],
    "transforms.steps": ["RestoreGridd"],
    "transforms.window": ["WindowCTd"],
}
_MODULE_BY_NAME = {name: module for module, names in _PUBLIC_NAMES.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'clms_monai' has no attribute {name!r}")
    return getattr(import_module(f"clms_monai.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
