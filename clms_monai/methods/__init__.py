"""Adaptation methods, one in each module."""

from pydoc import locate
from typing import Any

from clms_monai.errors import InputError, create_unknown_name_error

# The name of each method, which is also that of its module, and its public class.
METHODS = {
    "clms_plus": "CLMSPlus",
    "clms": "CLMS",
    "adabn": "AdaBN",
    "tent": "Tent",
    "fsm": "FSM",
    "pafa_cl": "PAFACL",
    "tsf": "TSF",
    "crots": "CROTS",
    "iapc": "IAPC",
    "adami": "AdaMI",
    "adaent": "AdaEnt",
    "tta": "TTA",
    "adaptsegnet": "AdaptSegNet",
    "adasource": "AdaSource",
    "cda": "CDA",
    "lwf": "LwF",
    "icarl": "ICaRL",
    "supervised": "Supervised",
}


def get_method_target(name: Any) -> str:
    """Return the dotted path of the class of one of `METHODS`. A dotted path is returned unchanged."""
    if not isinstance(name, str) or not (name in METHODS or "." in name):
        raise create_unknown_name_error("method", name, list(METHODS))
    return f"clms_monai.{METHODS[name]}" if name in METHODS else name


def get_method_class(name: str) -> Any:
    """Return the class of one of `METHODS`, or the subclass of `Method` that a dotted path names."""
    from clms_monai.methods.base import Method

    method_class = locate(get_method_target(name))
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise InputError(f"method: {name} is not an importable subclass of clms_monai.Method. Check PYTHONPATH.")
    return method_class
