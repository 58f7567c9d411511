"""Helpers for the tests of compare."""

import clms_monai
from clms_monai.comparison.experiment import read_experiment
from clms_monai.comparison.plan import Plan


def create_entry(class_name):
    """Return the entry of a class in doubles.py. The entry of `NoopMethod` is named `noop`."""
    return {"name": class_name.removesuffix("Method").lower(), "method": f"tests.comparison.doubles.{class_name}"}


def create_runs(**options):
    experiment = read_experiment(options)
    return Plan(experiment, clms_monai.ModelFolder(experiment.model)).create_runs()


def get_file_signatures(directory):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in directory.rglob("*") if path.is_file()}
