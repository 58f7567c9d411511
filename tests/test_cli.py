"""The flags, help and error messages of the `clms` command."""

import subprocess
import sys

import pytest

from clms_monai.cli import create_parser, main
from tests.tiny_models import TINY_MODEL_OPTIONS, format_cli_arguments

_HELP_PROGRAM = """
import sys
from clms_monai.cli import main
try:
    main(["adapt", "--help"])
finally:
    print("torch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--stepz", "3"], "Did you mean '--steps'"),
        (["--steps", "0"], "steps: must be greater than or equal to 1"),
        (["--task", "prostata"], "Did you mean 'prostate'"),
        (["--preset", "small"], "Choose from full, compact"),
        (["--site", "site_c"], "site_a, site_b"),
        (["--device", "gpu"], "device: 'gpu' is unknown"),
        (["--data", "nowhere.csv"], "nowhere.csv"),
        (["--classes", "a,b"], "No training label contains the value 2"),
        (["--pretrained", "nowhere.pt"], "nowhere.pt"),
        (["--set", "presets#compact#sise=3"], "Did you mean 'size'"),
        (["--set", "method_def#los=3"], "los"),
        (["--set", "method_def#loss#_target_=clms_monai.Nothing"], "clms_monai.Nothing"),
    ],
)
def test_invalid_argument_gives_a_one_line_error_and_no_output(tmp_path, phantoms, capsys, arguments, message):
    valid_arguments = format_cli_arguments(
        {**TINY_MODEL_OPTIONS, "data": phantoms, "steps": 1, "output": tmp_path / "model"}
    )
    assert main(["train", *valid_arguments, *arguments]) == 1
    stderr = capsys.readouterr().err
    assert message in stderr
    assert len(stderr.splitlines()) == 1
    assert not (tmp_path / "model").exists()


def test_help_does_not_import_torch():
    lines = subprocess.run([sys.executable, "-c", _HELP_PROGRAM], capture_output=True, text=True).stdout.splitlines()
    assert any("--auxiliary" in line for line in lines)
    assert lines[-1] == "False"


@pytest.mark.parametrize("flag", ["--label_map", "--label-map"])
def test_flags_have_both_spellings(flag):
    assert create_parser().parse_args(["check", "--data", "scans", flag, "2:1"]).label_map == "2:1"
