"""`clms export --format nnunet`, and the adaptation of ensembles and regions."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from nnunetv2.postprocessing.remove_connected_components import apply_postprocessing

import clms_monai
from clms_monai import InputError, ModelFolder
from clms_monai.bundle.site_router import SiteRouter
from clms_monai.cli import main
from clms_monai.models.ensemble import Ensemble
from tests.interop import zoo
from tests.interop.nnunet.factories import (
    FILTER_FUNCTION,
    REGIONS,
    compute_dice,
    create_configuration,
    create_dataset,
    create_plans,
    predict_with_stock,
    read_array,
    to_old_format,
    to_residual_encoder,
    write_case,
    write_results,
)
from tests.tiny_models import read_file_contents

MIN_DICE = 0.995
SHORT_RUN = {"steps": 4, "judge": False, "report": False}
VARIANTS = {
    "3d": {},
    "2d": {"plans": create_plans({"2d": create_configuration(patch_size=(16, 24), spacing=(1.0, 1.0))})},
    "residual_encoder": {"plans": create_plans({"3d_fullres": to_residual_encoder(create_configuration())})},
    "old_plans": {"plans": create_plans({"3d_fullres": to_old_format(create_configuration())})},
    "regions": {"dataset": create_dataset(REGIONS, regions_class_order=[1, 2])},
    "batch_norm": {"trainer_name": "nnUNetTrainerBN"},
}


def import_results(results):
    return clms_monai.import_model(model=results, output=results.with_name("model"))


def export_results(model, **options):
    return clms_monai.export(model=model, output=model.with_name("exported"), format="nnunet", **options)


def load_weights(results, fold):
    return torch.load(results / f"fold_{fold}/checkpoint_final.pth", weights_only=False)["network_weights"]


def predict_mask(model, scans, **options):
    output = clms_monai.predict(model=model, data=scans, output=model.with_name("masks"), review=False, **options)
    return read_array(next(output.glob("*.nii.gz")))


def train_and_adapt(root, *, plans=None, dataset=None, **options):
    """Return a model that stock nnU-Net trained, adapted to one scan with a translator, and that scan's files."""
    from tests.interop.nnunet.training import train_with_stock

    results = train_with_stock(root, plans or create_plans(), dataset or create_dataset(), **options)
    paths, _ = write_case(root / "scans")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clms_monai.methods.alignment.select_translator", lambda *arguments: 1)
        model = clms_monai.adapt(model=results, data=root / "scans", site="new", output=root / "adapted", **SHORT_RUN)
    return model, paths


class TestImportedModel:
    @pytest.fixture(scope="class")
    def results(self, tmp_path_factory):
        results = write_results(tmp_path_factory.mktemp("imported") / "results", folds=(0, 3))
        steps = {"postprocessing_fns": [FILTER_FUNCTION], "postprocessing_kwargs": [{"labels_or_regions": [1, 2]}]}
        (results / "postprocessing.json").write_text(json.dumps(steps))
        return results

    @pytest.fixture(scope="class")
    def model(self, results):
        return import_results(results)

    @pytest.fixture(scope="class")
    def exported(self, model):
        output = model.with_name("exported")
        assert main(["export", "--model", str(model), "--format", "nnunet", "--output", str(output)]) == 0
        return output

    @pytest.mark.parametrize("fold", [0, 3])
    def test_each_fold_keeps_its_weights(self, results, exported, fold):
        torch.testing.assert_close(load_weights(exported, fold), load_weights(results, fold), rtol=0, atol=0)

    @pytest.mark.parametrize("name", ["plans.json", "dataset.json"])
    def test_json_files_keep_their_content(self, results, exported, name):
        assert json.loads((exported / name).read_text()) == json.loads((results / name).read_text())

    def test_stock_postprocessing_keeps_the_largest_component(self, exported):
        steps = pickle.loads((exported / "crossval_results_folds_0_3/postprocessing.pkl").read_bytes())
        assert apply_postprocessing(np.array([[1, 2, 0, 1]]), *steps).tolist() == [[1, 2, 0, 0]]

    def test_import_of_the_export_gives_the_same_model(self, tmp_path, model, exported):
        assert read_file_contents(
            clms_monai.import_model(model=exported, output=tmp_path / "model")
        ) == read_file_contents(model)

    def test_repeated_export_changes_nothing(self, model, exported):
        expected = read_file_contents(exported)
        assert read_file_contents(export_results(model)) == expected

    def test_other_format_is_not_written_over_it(self, model, exported):
        with pytest.raises(InputError, match="never overwritten"):
            clms_monai.export(model=model, output=exported)

    def test_original_results_are_not_overwritten(self, results, model):
        with pytest.raises(InputError, match="never overwritten"):
            clms_monai.export(model=model, output=results, format="nnunet")

    def test_output_inside_the_original_results_is_refused(self, results, model):
        with pytest.raises(InputError, match="is in the model directory"):
            clms_monai.export(model=model, output=results / "adapted", format="nnunet")

    def test_files_of_an_interrupted_export_are_discarded(self, tmp_path, model, exported):
        (tmp_path / ".staging/fold_1").mkdir(parents=True)
        (tmp_path / ".staging/fold_1/checkpoint_final.pth").write_text("incomplete")
        assert read_file_contents(
            clms_monai.export(model=model, output=tmp_path, format="nnunet")
        ) == read_file_contents(exported)

    def test_bundle_format_names_the_components_and_the_right_format(self, tmp_path, model):
        with pytest.raises(InputError, match=r"no equivalent of .*NnunetInferer.*Use format=nnunet"):
            clms_monai.export(model=model, output=tmp_path, format="bundle")

    def test_unknown_format_lists_the_formats(self, tmp_path, model):
        with pytest.raises(InputError, match="nnunet, bundle"):
            clms_monai.export(model=model, output=tmp_path, format="tensorrt")


def test_imported_bundle_is_refused(tmp_path):
    model = clms_monai.import_model(model=zoo.write_spleen_bundle(tmp_path / "bundle"), output=tmp_path / "model")
    with pytest.raises(InputError, match=r"not imported from nnU-Net.*Use format=bundle"):
        export_results(model)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_stock_gives_the_masks_of_the_adapted_model(tmp_path, variant):
    model, paths = train_and_adapt(tmp_path, **VARIANTS[variant])
    assert "distilled" in ModelFolder(model).sites[-1]["outcome"]
    actual = read_array(predict_with_stock(export_results(model), paths, tmp_path / "stock.nii.gz"))
    assert min(compute_dice(actual, predict_mask(model, tmp_path / "scans", site="new"), [0, 1, 2])) >= MIN_DICE


@pytest.mark.slow
class TestAdaptedEnsemble:
    @pytest.fixture(scope="class")
    def model(self, tmp_path_factory):
        return train_and_adapt(tmp_path_factory.mktemp("ensemble"), folds=(0, 1))[0]

    def test_site_has_one_network(self, model):
        assert not isinstance(clms_monai.load_model(model, site="new").network, Ensemble)

    def test_source_keeps_the_ensemble(self, tmp_path, model):
        exported = clms_monai.export(model=model, output=tmp_path, format="nnunet", site="source")
        (results,) = model.parent.glob("results/*/*")
        torch.testing.assert_close(load_weights(exported, 1), load_weights(results, 1), rtol=0, atol=0)

    def test_latest_state_is_the_adapted_member(self, model):
        router = SiteRouter(ModelFolder(model), torch.device("cpu"))
        assert router.get_state("latest").weights == router.get_state("new").weights == "models/member_2.pt"

    def test_second_adaptation_keeps_the_first_state(self, tmp_path, model):
        options = {"data": model.with_name("scans"), "site": "other", **SHORT_RUN}
        second_model = clms_monai.adapt(model=model, output=tmp_path / "second", **options)
        expected = clms_monai.load_model(model, site="new").state_dict()
        torch.testing.assert_close(clms_monai.load_model(second_model, site="new").state_dict(), expected)
        assert clms_monai.load_model(second_model, site="other").state_dict().keys() == expected.keys()

    def test_stock_command_with_the_original_folds_gives_the_predicted_masks(self, tmp_path, model):
        results = tmp_path / "results/Dataset001_Tiny/nnUNetTrainer__nnUNetPlans__3d_fullres"
        clms_monai.export(model=model, output=results, format="nnunet")
        scans = model.with_name("scans")
        script = "from nnunetv2.inference.predict_from_raw_data import predict_entry_point as main; main()"
        arguments = ["-i", scans, "-o", tmp_path / "stock", "-d", "1", "-c", "3d_fullres", "-f", "0", "1"]
        arguments += ["-device", "cpu", "-npp", "0", "-nps", "0"]
        environment = {**os.environ, "nnUNet_results": str(tmp_path / "results")}
        subprocess.run([sys.executable, "-c", script, *arguments], env=environment, check=True)
        actual = read_array(tmp_path / "stock/case0.nii.gz")
        assert min(compute_dice(actual, predict_mask(model, scans, site="new"), [0, 1, 2])) >= MIN_DICE
