import json
import pickle
from fractions import Fraction

import pytest
import torch

from clms_monai.errors import InputError
from clms_monai.interop.nnunet import library
from clms_monai.interop.nnunet.description import describe_results
from clms_monai.interop.nnunet.network import create_nnunet_network, to_nnunet_weights
from clms_monai.interop.nnunet.results import find_results_files
from tests.interop.nnunet.factories import (
    FILTER_FUNCTION,
    LABELS,
    create_configuration,
    create_dataset,
    create_plans,
    edit_json,
    to_residual_encoder,
    write_results,
)

CONFIGURATION = ["configurations", "3d_fullres"]
NETWORK_ARGUMENTS = [*CONFIGURATION, "architecture", "arch_kwargs"]


def describe(directory, **options):
    return describe_results(find_results_files(directory), **options)


@pytest.fixture
def results(tmp_path):
    return write_results(tmp_path / "results")


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ([*CONFIGURATION, "architecture", "network_class_name"], "fractions.Fraction", "fractions.Fraction"),
        ([*NETWORK_ARGUMENTS, "nonlin"], "fractions.Fraction", "nonlin.*fractions.Fraction"),
        ([*NETWORK_ARGUMENTS, "nonlin_kwargs"], {"inplace": "$1 + 1"}, "nonlin_kwargs"),
        ([*NETWORK_ARGUMENTS, "norm_op_kwargs"], {"_target_": 1}, "norm_op_kwargs"),
        ([*NETWORK_ARGUMENTS, "block"], "custom.Block", "block"),
        ([*NETWORK_ARGUMENTS, "n_stages"], 4, "architecture cannot be built"),
        ([*CONFIGURATION, "preprocessor_name"], "CustomPreprocessor", "CustomPreprocessor"),
        ([*CONFIGURATION, "resampling_fn_data"], "deepcopy", "deepcopy"),
        ([*CONFIGURATION, "normalization_schemes"], ["CustomNormalization"], "CustomNormalization"),
        ([*CONFIGURATION, "previous_stage"], "3d_lowres", "is a cascade.*3d_lowres"),
        ([*CONFIGURATION, "inherits_from"], "missing", "missing does not exist"),
        ([*CONFIGURATION, "spacing"], [1, 1], "do not match"),
        (["image_reader_writer"], "CustomIO", "CustomIO"),
        (["transpose_forward"], [0, 0, 1], "permutation"),
    ],
)
def test_unsupported_plans_are_rejected_by_name(results, keys, value, message):
    edit_json(results / "plans.json", keys, value)
    with pytest.raises(InputError, match=f"plans.json: .*{message}"):
        describe(results)


@pytest.mark.parametrize("name", ["plans.json", "dataset.json"])
def test_missing_json_file_is_named(results, name):
    (results / name).unlink()
    with pytest.raises(InputError, match=f"{name}: is missing"):
        describe(results)


def test_weights_of_another_network_are_rejected(results):
    edit_json(results / "dataset.json", ["labels", "vessel"], 3)
    with pytest.raises(InputError, match="checkpoint_final.pth: does not fit the network"):
        describe(results)


def test_checkpoint_with_pickled_object_is_rejected(tmp_path):
    with pytest.raises(InputError, match="holds more than weights"):
        describe(write_results(tmp_path / "results", logging=Fraction(1, 2)))


def test_trainer_with_own_network_is_rejected_by_name(tmp_path):
    with pytest.raises(InputError, match="nnUNet_Primus_S_Trainer builds its own network"):
        describe(write_results(tmp_path / "results", trainer_name="nnUNet_Primus_S_Trainer"))


def test_trainer_with_several_bases_is_accepted(tmp_path):
    results = write_results(tmp_path / "results", trainer_name="nnUNetTrainer_onlyMirror01_DA5")
    assert describe(results).record["nnunet"]["trainer_name"] == "nnUNetTrainer_onlyMirror01_DA5"


def test_unknown_trainer_needs_base_trainer(tmp_path):
    results = write_results(tmp_path / "results", trainer_name="LabTrainer")
    with pytest.raises(InputError, match="LabTrainer is not part of nnU-Net.*base_trainer=nnUNetTrainer"):
        describe(results)
    assert describe(results, base_trainer="nnUNetTrainer").record["nnunet"]["trainer_name"] == "LabTrainer"


def test_missing_package_names_the_extra(results, monkeypatch):
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"clms-monai\[nnunet\]"):
        describe(results)


def test_record_holds_no_case_name_or_path(tmp_path):
    plans = create_plans() | {"pretrain_info": {"checkpoint_path": "/home/smith/model.pth"}}
    dataset = create_dataset(dataset={"smith": {"images": ["/data/smith.nii.gz"]}})
    description = describe(write_results(tmp_path / "results", plans, dataset))
    assert "smith" not in json.dumps([description.record, description.definitions])


@pytest.mark.parametrize(
    ("mirroring_axes", "labels", "expected"),
    [
        ((0, 1, 2), LABELS, [0, 1]),
        ((0, 1), LABELS, [0]),
        (None, LABELS, []),
        ((0, 1, 2), {"background": 0, "kidney_left": 1, "kidney_right": 2}, []),
    ],
)
def test_flips_are_the_safe_in_plane_mirroring_axes(tmp_path, mirroring_axes, labels, expected):
    results = write_results(
        tmp_path / "results", dataset=create_dataset(labels), inference_allowed_mirroring_axes=mirroring_axes
    )
    assert describe(results).record["flips"] == expected


def test_classes_are_ordered_by_value(tmp_path):
    dataset = create_dataset({"lesion": "2", "background": "0", "organ": "1", "ignore": 3})
    record = describe(write_results(tmp_path / "results", dataset=dataset)).record
    assert record["classes"] == ["organ", "lesion"]
    assert record["label_map"] == {"3": 255}


@pytest.mark.parametrize("suffix", ["json", "pkl"])
def test_component_filters_use_class_indices(tmp_path, suffix):
    from nnunetv2.postprocessing import remove_connected_components

    dataset = create_dataset({"background": 0, "whole": [1, 2], "core": 1}, regions_class_order=[2, 1])
    results = write_results(tmp_path / "results", dataset=dataset)
    arguments = [{"labels_or_regions": [(1, 2), 1]}, {"labels_or_regions": 1}]
    path = results / "crossval_results_folds_0_1" / f"postprocessing.{suffix}"
    path.parent.mkdir()
    if suffix == "json":
        path.write_text(json.dumps({"postprocessing_fns": [FILTER_FUNCTION] * 2, "postprocessing_kwargs": arguments}))
    else:
        path.write_bytes(pickle.dumps(([getattr(remove_connected_components, FILTER_FUNCTION)] * 2, arguments)))
    assert describe(results).definitions["postprocessing"]["component_filters"] == [[1, 2], [2]]


def test_unknown_postprocessing_function_is_rejected_by_name(results):
    (results / "postprocessing.pkl").write_bytes(pickle.dumps(([Fraction], [{}])))
    with pytest.raises(InputError, match="fractions.Fraction is not supported"):
        describe(results)


@pytest.mark.parametrize("configuration", [create_configuration(), to_residual_encoder(create_configuration())])
def test_weights_round_trip(tmp_path, configuration):
    results = write_results(tmp_path / "results", create_plans({"3d_fullres": configuration}))
    description = describe(results)
    arguments = description.record["nnunet"]["network_arguments"]
    network = create_nnunet_network(**arguments)
    network.load_state_dict(description.state_dict)
    assert len(network.state_dict()) == len(list(network.parameters()))
    expected = torch.load(results / "fold_all" / "checkpoint_final.pth", weights_only=False)["network_weights"]
    torch.testing.assert_close(to_nnunet_weights(network.state_dict(), **arguments), expected, atol=0, rtol=0)
