"""Which network a trainer builds. The trainers' source is parsed, because importing them takes seconds."""

import ast
from functools import cache
from pathlib import Path

from clms_monai.errors import InputError
from clms_monai.interop.nnunet.library import import_nnunet

DEFAULT_TRAINER = "nnUNetTrainer"
BATCH_NORM_TRAINER = "nnUNetTrainerBN"
_BUILD_METHOD = "build_network_architecture"


def uses_batch_norm(trainer_name: str) -> bool:
    """Return whether the trainer replaces the plans' normalisation layers by batch norm.

    Raises:
        InputError: if the trainer builds any other network than that of the plans, or is unknown. Weights that fit
            do not prove that a network is the same, because activation functions have none.
    """
    builder_name = _find_network_builder(trainer_name)
    if builder_name is None:
        raise InputError(
            f"the trainer {trainer_name} is not part of nnU-Net, so its network is unknown. If it does not override "
            f"{_BUILD_METHOD}, import the model with base_trainer={DEFAULT_TRAINER}."
        )
    if builder_name not in (DEFAULT_TRAINER, BATCH_NORM_TRAINER):
        raise InputError(f"the trainer {trainer_name} builds its own network, which is not supported.")
    return builder_name == BATCH_NORM_TRAINER


def _find_network_builder(class_name: str) -> str | None:
    """Return the class whose `build_network_architecture` the class `class_name` uses, or None if it is unknown."""
    definition = _parse_trainer_classes().get(class_name)
    if definition is None:
        return None
    if any(isinstance(node, ast.FunctionDef) and node.name == _BUILD_METHOD for node in definition.body):
        return class_name
    builder_names = [_find_network_builder(ast.unparse(base)) for base in definition.bases]
    # With several bases, an override takes precedence over the method of their common ancestor.
    return next((name for name in builder_names if name != DEFAULT_TRAINER), DEFAULT_TRAINER if builder_names else None)


@cache
def _parse_trainer_classes() -> dict[str, ast.ClassDef]:
    directory = Path(import_nnunet("training.nnUNetTrainer").__path__[0])
    modules = [ast.parse(path.read_bytes()) for path in sorted(directory.rglob("*.py"))]
    return {node.name: node for module in modules for node in module.body if isinstance(node, ast.ClassDef)}
