"""The shipped bundles agree with their template, and with the classes that they configure."""

import inspect

import pytest

import clms_monai
from bundles.template.adapt import create_adapt_config
from bundles.template.generate import BUNDLES_DIRECTORY, render_bundles
from bundles.template.tasks import TASKS

ADAPT_CONFIG = create_adapt_config("prostate", TASKS["prostate"])


def test_committed_bundles_are_current():
    paths = [path for path in BUNDLES_DIRECTORY.glob("clms_*/**/*") if path.is_file()]
    actual = {path: path.read_text(encoding="utf-8") for path in paths}
    assert actual == render_bundles(), "Run `python -m bundles.template`."


@pytest.mark.parametrize("component", [ADAPT_CONFIG["methods"]["clms_plus"], ADAPT_CONFIG["judge_def"]])
def test_config_shows_every_setting_at_its_default(component):
    component_type = getattr(clms_monai, component["_target_"].removeprefix("clms_monai."))
    parameters = inspect.signature(component_type).parameters
    assert set(parameters) == set(component) - {"_target_"}
    scalars = {name: value for name, value in component.items() if not isinstance(value, str | dict)}
    assert scalars == {name: parameters[name].default for name in scalars}
