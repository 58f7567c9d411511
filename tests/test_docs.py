"""The documentation's commands and links."""

import json
import re
import shlex
import shutil
from itertools import pairwise

import pytest

from clms_monai.bundle.tasks import find_task_bundle
from clms_monai.cli import create_parser, main
from clms_monai.config.keys import validate_key
from clms_monai.config.options import COMMAND_OPTIONS
from tests.doc_inputs import InputFactory
from tests.tiny_models import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("data_manifests/*.md"))]
SKIPPED_COMMANDS = ("serve", "demo")  # other tests run these
# The commands of the other pages need downloaded data sets.
MANUAL_PAGES = [page for page in PAGES if page.parent.name != "data_manifests" and page.stem != "results"]
SHORT_RUN_FLAGS = {
    "train": ["--steps=1", "--batch_size=2", "--pretrained=false"],
    "adapt": ["--steps=1", "--batch_size=2"],
    "equip": ["--steps=1"],
    "compare": ["--steps=1", "--batch_size=1", "--report=false"],
}


def find_commands(page):
    """Return the arguments of each `clms` command on `page`."""
    lines = re.findall(r"^ *clms (\w.*)$", page.read_text().replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(re.sub(r"\s#.*", "", line)) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("page", list(filter(find_commands, PAGES)), ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_have_valid_options(page):
    for command_line in find_commands(page):
        arguments = create_parser().parse_args(command_line)
        for setting in getattr(arguments, "set", []):
            config = find_task_bundle("prostate") / "configs" / COMMAND_OPTIONS[arguments.command].config_name
            validate_key(setting.partition("=")[0], json.loads(config.read_text()))


def test_python_page_examples_run_in_order(tmp_path, monkeypatch, phantoms, source_model):
    monkeypatch.chdir(tmp_path)
    InputFactory(phantoms, source_model).create_input("adapted_model")
    shutil.copy(min((phantoms.parent / "images").iterdir()), "scan.nii.gz")
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(code, namespace)
    assert namespace["labels"].shape == (1, 40, 40, 16)
    assert namespace["result"].model.translator is None
    assert namespace["mask"].shape == (1, 48, 48, 8)
    assert namespace["loss"].isfinite()


def find_input_names(arguments):
    """Return every comma-separated value in a command's `arguments`, except that of `--output`."""
    values = [value for flag, value in pairwise(arguments) if flag != "--output"]
    return [name for value in values for name in value.split(",")]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(find_commands, MANUAL_PAGES)), ids=lambda page: page.name)
def test_commands_of_a_page_run_in_order(page, tmp_path, monkeypatch, capsys, phantoms, source_model):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page.read_text(), re.DOTALL):
        (tmp_path / name).write_text(code)
    input_factory = InputFactory(phantoms, source_model)
    for command, *arguments in find_commands(page):
        if command in SKIPPED_COMMANDS:
            continue
        for name in find_input_names(arguments):
            input_factory.create_input(name)
        extra_flags = list(SHORT_RUN_FLAGS.get(command, ()))
        if command == "train":
            preset = "full" if any("presets#full" in argument for argument in arguments) else "compact"
            extra_flags += [f"--preset={preset}", f"--set=presets#{preset}#size=32"]
        if "--experiment" in arguments:
            extra_flags += ["--methods=clms", "--sites=target_1"]
        assert main([command, *arguments, *extra_flags]) == 0, (arguments, capsys.readouterr().err)
