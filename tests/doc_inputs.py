"""The input files that the documentation's commands name, generated from phantoms on demand."""

import shutil
from functools import partial
from pathlib import Path

import nibabel as nib
import pandas as pd
from monai.bundle import ConfigParser

import clms_monai
from benchmarks.stock_bundles import INTENSITY_TRANSFORMS, NETWORKS, create_inference_config, write_bundle
from clms_monai.phantoms import heart, retina
from tests.interop.nnunet.factories import create_configuration, create_plans, write_results
from tests.io.factories import write_dicom_series
from tests.tiny_models import ROOT, write_edited_manifest


class InputFactory:
    """Creates inputs in the working directory, from the manifest of the pelvis phantoms and a model of its site_a."""

    def __init__(self, manifest_path, source_model):
        self.manifest_path = manifest_path
        self.source_model = source_model
        write_target_manifest = partial(self._write_site_manifest, site="site_b")
        write_prostate_manifest = partial(self._write_renamed_manifest, source_site="runmc", target_sites=["ucl"])
        self.writers = {
            "source.csv": partial(self._write_site_manifest, site="site_a"),
            "new_site.csv": write_target_manifest,
            "target.csv": write_target_manifest,
            "labelled.csv": write_target_manifest,
            "manifest.csv": partial(self._write_renamed_manifest, source_site="site_a", target_sites=["ucl"]),
            "prostate/manifest.csv": write_prostate_manifest,
            "prostate/unlabelled.csv": write_prostate_manifest,
            "runs/prostate/manifest.csv": self._write_experiment_inputs,
            "heart.csv": partial(_write_phantom_manifest, dataset=heart.PHANTOMS, case_count=1),
            "acdc.csv": _write_three_class_manifest,
            "rop.csv": partial(_write_phantom_manifest, dataset=retina.PHANTOMS, case_count=16, shape=(32, 32)),
            "new_site/": self._copy_target_images,
            "export/": partial(write_dicom_series, SeriesDescription="t2_tse_tra"),
            "source_model": partial(shutil.copytree, source_model),
            "adapted_model": self._write_adapted_model,
            "masks": self._write_masks,
            "unadapted": self._write_masks,
            "adapted": self._write_masks,
            "Dataset501_Prostate": _write_nnunet_results,
            "their_bundle": _write_third_party_bundle,
            "clms_bladder": partial(shutil.copytree, ROOT / "bundles/clms_prostate"),
        }

    def create_input(self, name):
        """Create the file or directory `name`, if it has a writer and does not exist."""
        path = Path(name)
        if name in self.writers and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self.writers[name](path)

    def _write_site_manifest(self, path, site):
        write_edited_manifest(self.manifest_path, path, lambda table: table[table["site"] == site].drop(columns="site"))

    def _write_renamed_manifest(self, path, source_site, target_sites):
        """Write site_a as `source_site`, and a copy of site_b for each of `target_sites`."""

        def rename_sites(table):
            site_tables = [table[table["site"] == "site_a"].assign(site=source_site)]
            target_table = table[table["site"] == "site_b"]
            for index, site in enumerate(target_sites):
                case_suffix = f"_{index}" if index else ""
                site_tables.append(target_table.assign(site=site, case=target_table["case"] + case_suffix))
            return pd.concat(site_tables)

        write_edited_manifest(self.manifest_path, path, rename_sites)

    def _write_experiment_inputs(self, path):
        self._write_renamed_manifest(path, "source", ["target_1", "target_2", "target_3"])
        for number in (1, 2, 3):
            self._write_site_manifest(path.with_name(f"auxiliary_{number}.csv"), "site_a")
        shutil.copytree(ROOT / "experiments", "experiments")

    def _copy_target_images(self, path):
        shutil.copytree(self.manifest_path.parent / "images", path, ignore=shutil.ignore_patterns("phantom_a*"))

    def _write_masks(self, path):
        clms_monai.predict(model=self.source_model, data=self.manifest_path, site="site_b", output=path)

    def _write_adapted_model(self, path):
        self.create_input("new_site.csv")
        clms_monai.adapt(model=self.source_model, data="new_site.csv", site="new_site", method="adabn", output=path)


def _write_phantom_manifest(path, dataset, **options):
    manifest_path = dataset.write(path.with_suffix(""), **options)
    write_edited_manifest(manifest_path, path, lambda table: table)


def _write_three_class_manifest(path):
    _write_phantom_manifest(path, heart.PHANTOMS, case_count=1)
    for label_path in pd.read_csv(path)["label"]:
        label = nib.load(label_path, mmap=False)
        class_indices = label.get_fdata().clip(0, 600) // 200
        nib.save(nib.Nifti1Image(class_indices, label.affine), label_path)


def _write_third_party_bundle(path):
    config = create_inference_config(NETWORKS["unet"], INTENSITY_TRANSFORMS["unet"], [32, 32, 8], [5, 5, 7])
    network = ConfigParser(config).get_parsed_content("network_def")
    write_bundle(path, config, network, ["background", "gland"])


def _write_nnunet_results(path):
    plans = create_plans({"3d_fullres": create_configuration(spacing=(7.0, 5.0, 5.0))})
    write_results(path / "nnUNetTrainer__nnUNetPlans__3d_fullres", plans, folds=(0, 1))
