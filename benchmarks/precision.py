"""Print a model's mean test Dice in float32 and in bfloat16, which is emulated, slowly, if the hardware lacks it.

python -m benchmarks.precision MODEL MANIFEST SITE
"""

import argparse
from tempfile import TemporaryDirectory
from unittest.mock import patch

import clms_monai


def compute_mean_dice(model: str, manifest: str, site: str, *, use_bfloat16: bool) -> float:
    cohort = {"data": manifest, "site": site, "split": "test"}
    with (
        TemporaryDirectory() as directory,
        patch("clms_monai.runtime.devices.has_native_bfloat16", return_value=use_bfloat16),
    ):
        masks = clms_monai.predict(model=model, review=False, output=f"{directory}/masks", **cohort)
        scores = clms_monai.evaluate(predictions=masks, report=False, output=f"{directory}/scores", **cohort)
    return scores["dice"].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "manifest", "site"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    for dtype in ("float32", "bfloat16"):
        dice = compute_mean_dice(arguments.model, arguments.manifest, arguments.site, use_bfloat16=dtype == "bfloat16")
        print(f"{dtype}: {100 * dice:.3f}", flush=True)


if __name__ == "__main__":
    main()
