"""The demo, from the checkout and from installs outside it."""

import os
import subprocess
import sys

import pandas as pd
import pytest

from tests.tiny_models import ROOT, run_monai_bundle

pytestmark = pytest.mark.slow


def assert_demo_succeeded(directory):
    dice = pd.read_csv(directory / "evaluation" / "cases.csv").groupby("model")["dice"].mean()
    assert dice["after"] > dice["before"] + 0.05
    assert (directory / "demo.png").stat().st_size > 10_000
    assert (directory / ".gitignore").read_text().endswith("*\n")


def test_unmodified_adapt_config_runs_the_demo(tmp_path):
    result = run_monai_bundle(ROOT / "bundles/clms_prostate/configs/adapt.json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "runs the demo on generated phantoms" in result.stdout
    assert_demo_succeeded(tmp_path / "clms_demo")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_the_demo(tmp_path, source):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone"], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", package], check=True)

    process_options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}, "text": True}
    code = "from clms_monai.bundle.tasks import find_task_bundle; print(find_task_bundle('prostate'))"
    assert subprocess.check_output([sys.executable, "-c", code], **process_options).startswith(str(tmp_path / "site"))
    if source == "wheel":
        script = [sys.executable, ROOT / "tests/config/every_config.py", tmp_path / "configs"]
        assert subprocess.check_output(script, **process_options).count(f"ran {tmp_path / 'site'}") == 5
    assert "after adaptation" in subprocess.check_output([tmp_path / "site/bin/clms", "demo"], **process_options)
    assert_demo_succeeded(tmp_path / "clms_demo")
