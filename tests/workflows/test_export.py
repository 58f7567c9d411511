"""`clms export` to TorchScript and ONNX, and MONAI's own tools on a model directory."""

import json
import shutil
from unittest.mock import patch

import monai.bundle
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import clms_monai
from clms_monai import InputError, ModelFolder, SegmentationModel
from clms_monai.bundle.config_items import build_components, build_item
from clms_monai.cli import main
from clms_monai.io import find_cases, find_mask, read_case, read_label
from tests.tiny_models import read_file_contents, read_model_record, read_nifti_masks

TONE_TRANSLATOR = {"_target_": "clms_monai.ToneTranslator", "brightness": [0.3], "flatten": 0.5}
GENERATOR = {"_target_": "clms_monai.Generator", "channels": 3, "widths": [4, 8, 8, 8, 8]}


class ExportedNetwork(nn.Module):
    """Runs an exported file as a module."""

    def __init__(self, path):
        super().__init__()
        self.device_marker = nn.Parameter(torch.zeros(()))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        if path.suffix == ".ts":
            self.run = torch.jit.load(path).forward
        else:
            session = onnxruntime.InferenceSession(str(path), options)
            self.run = lambda image: torch.from_numpy(session.run(["logits"], {"image": image.contiguous().numpy()})[0])

    def forward(self, image):
        return self.run(image)


class BatchDependentNetwork(nn.Module):
    def forward(self, image):
        return image if len(image) == 2 else -image


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def set_input_format(model, **entries):
    path = model / "configs/metadata.json"
    edit_json(path, lambda metadata: metadata["network_data_format"]["inputs"]["image"].update(entries))


def copy_with_state(model, path, translator=None, **state):
    """Copy `model` to `path`, and give its newest state `translator` and the entries `state`."""
    shutil.copytree(model, path)
    if translator:
        torch.manual_seed(0)
        torch.save(build_item({"translator": translator}, "translator").state_dict(), path / "models/translator_9.pt")
        state |= {"translator": translator, "translator_weights": "models/translator_9.pt"}
    edit_json(path / "configs/model.json", lambda record: record["sites"][-1].update(state))
    return path


def create_workflow(model, **overrides):
    config_file = str(model / "configs/inference.json")
    return monai.bundle.create_workflow(config_file=config_file, workflow_type="infer", logging_file=False, **overrides)


@patch("clms_monai.runtime.devices.has_native_bfloat16", lambda device: False)  # the files compute in float32
def assert_files_give_predicted_masks(model, site, phantoms, directory):
    """Each exported file, with the components in export.json, must give the masks of `clms predict`."""
    assert main(["export", "--model", str(model), "--site", site, "--output", str(directory / "export")]) == 0
    clms_monai.predict(model=model, data=phantoms, split="test", state=site, output=directory / "masks", review=False)
    description = json.loads((directory / "export/export.json").read_text())
    assert description["input"]["may_grow_by"] == 16
    cases = find_cases(phantoms, split="test")
    expected = np.stack([read_label(find_mask(directory / "masks", case.id))[0].numpy() for case in cases])
    assert expected.any()
    spec = clms_monai.load_model(model).spec
    for name in ("model.ts", "model.onnx"):
        network = ExportedNetwork(directory / "export" / name)
        exported_model = SegmentationModel(network, spec, **build_components(description)._asdict())
        actual = np.stack([exported_model.predict(read_case(case)).numpy() for case in cases])
        assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) >= 0.999


@pytest.fixture(scope="module")
def exported_directory(tmp_path_factory, adapted_model):
    return clms_monai.export(model=adapted_model, output=tmp_path_factory.mktemp("export"))


@pytest.mark.parametrize("site", ["site_a", "site_b"])
def test_source_and_translated_states_give_predicted_masks(tmp_path, phantoms, adapted_model, site):
    model = copy_with_state(adapted_model, tmp_path / "model", TONE_TRANSLATOR, offsets=[0.4])
    assert_files_give_predicted_masks(model, site, phantoms, tmp_path)


@pytest.mark.slow
def test_clms_state_gives_predicted_masks(tmp_path, phantoms, source_model):
    model = tmp_path / "model"
    clms_monai.adapt(model=source_model, data=phantoms, site="site_b", method="clms", steps=4, output=model)
    assert read_model_record(model)["sites"][-1]["translator"]["_target_"] == "clms_monai.Generator"
    assert_files_give_predicted_masks(model, "site_b", phantoms, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "translator"),
    [
        ({"_target_": "clms_monai.DeepLabV2", "backbone": "resnet18"}, GENERATOR),
        ({"_target_": "clms_monai.ResUNet", "widths": [4, 8, 8, 8]}, TONE_TRANSLATOR),
    ],
    ids=["deeplab", "resunet"],
)
def test_other_networks_at_a_size_that_16_does_not_divide(tmp_path, phantoms, source_model, network, translator):
    model = copy_with_state(source_model, tmp_path / "model", translator)

    def replace_network(inference):
        inference.update(size=41, network_def=network)
        inference["inferer"]["roi_size"] = 41  # a slice of 48 pixels is padded to 57

    edit_json(model / "configs/inference.json", replace_network)
    set_input_format(model, spatial_shape=[41, 41])
    torch.manual_seed(0)
    torch.save(build_item({"network": network}, "network").state_dict(), model / "models/model.pt")
    # Without an offset, the untrained network labels every voxel or none.
    untrained_model = clms_monai.load_model(model)
    scan = untrained_model.preprocess(read_case(find_cases(phantoms)[0]))
    median_logit = untrained_model.infer(scan.image).probabilities.median().logit().item()
    edit_json(model / "configs/model.json", lambda record: record["sites"][0].update(offsets=[-median_logit]))
    assert_files_give_predicted_masks(model, "site_a", phantoms, tmp_path)


@pytest.mark.slow
def test_3d_network_with_several_classes(tmp_path, source_model, monkeypatch):
    model = copy_with_state(source_model, tmp_path / "model")
    edit_json(model / "configs/model.json", lambda record: record.update(classes=["gland", "lesion"]))
    set_input_format(model, spatial_shape=[16, 16, 8], num_channels=2)
    network = monai.networks.nets.UNet(3, 2, 3, (4, 8), (2,)).eval()
    monkeypatch.setattr(ModelFolder, "load_model", lambda *arguments: network)
    output = clms_monai.export(model=model, output=tmp_path / "export")
    description = json.loads((output / "export.json").read_text())
    assert description["input"]["shape"] == ["batch", 2, 16, 16, 8]
    assert description["output"]["channels"] == ["background", "gland", "lesion"]
    patches = torch.randn(5, 2, 16, 16, 8)
    torch.testing.assert_close(ExportedNetwork(output / "model.onnx")(patches), network(patches), atol=1e-3, rtol=0)


def test_repeated_export_changes_nothing(exported_directory, adapted_model):
    expected = read_file_contents(exported_directory)
    assert sorted(expected) == ["export.json", "model.onnx", "model.ts"]
    clms_monai.export(model=adapted_model, output=exported_directory, site="site_b")
    assert read_file_contents(exported_directory) == expected


def test_export_of_another_site_is_not_overwritten(exported_directory, adapted_model):
    expected = read_file_contents(exported_directory)
    with pytest.raises(InputError, match="never overwritten"):
        clms_monai.export(model=adapted_model, output=exported_directory, site="site_a")
    assert read_file_contents(exported_directory) == expected


def test_model_directory_is_refused_as_output(adapted_model):
    with pytest.raises(InputError, match="never overwritten"):
        clms_monai.export(model=adapted_model, output=adapted_model)


def test_file_is_refused_as_output(tmp_path, adapted_model):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is not a directory"):
        clms_monai.export(model=adapted_model, output=tmp_path / "file")


def test_unknown_site_lists_the_sites(tmp_path, adapted_model):
    with pytest.raises(InputError, match="Choose from site_a, site_b"):
        clms_monai.export(model=adapted_model, output=tmp_path, site="site_c")


def test_state_that_trains_on_each_scan_is_refused(tmp_path, source_model):
    model = copy_with_state(source_model, tmp_path / "model", per_scan={"steps": 1}, method="tta")
    with pytest.raises(clms_monai.NotApplicableError, match="tta, trains on each scan"):
        clms_monai.export(model=model, output=tmp_path / "export")


def test_nothing_is_written_if_logits_differ(tmp_path, source_model, monkeypatch):
    monkeypatch.setattr(ModelFolder, "load_model", lambda *arguments: BatchDependentNetwork())
    with pytest.raises(InputError, match=r"nothing was written\. The logits of model\.ts differ"):
        clms_monai.export(model=source_model, output=tmp_path / "export")
    assert not (tmp_path / "export").exists()


class TestMonaiTools:
    @pytest.fixture(autouse=True)
    def skip_logging_config(self, monkeypatch):
        # MONAI would apply the directory's logging.conf to this process, and so to later tests.
        monkeypatch.setattr("monai.bundle.workflows._apply_logging_file", lambda path: None, raising=False)

    @pytest.fixture
    def config_files(self, adapted_model):
        directory = adapted_model / "configs"
        return {"config_file": str(directory / "inference.json"), "meta_file": str(directory / "metadata.json")}

    def test_load_returns_the_newest_network(self, adapted_model):
        image = torch.rand(2, 1, 48, 48)
        network = monai.bundle.load(adapted_model.name, bundle_dir=adapted_model.parent, workflow_type="inference")
        torch.testing.assert_close(network.cpu().eval()(image), ModelFolder(adapted_model).network()(image))

    def test_network_matches_its_metadata(self, config_files):
        monai.bundle.verify_net_in_out("network_def", **config_files)

    def test_ckpt_export_traces_the_newest_network(self, tmp_path, adapted_model, config_files):
        image = torch.rand(2, 1, 48, 48)
        path = tmp_path / "model.ts"
        monai.bundle.ckpt_export(bundle_root=str(adapted_model), filepath=str(path), use_trace=True, **config_files)
        torch.testing.assert_close(torch.jit.load(path)(image), ModelFolder(adapted_model).network()(image))


def test_workflow_without_data_has_monai_properties(source_model):
    assert create_workflow(source_model).check_properties() == []


def test_workflow_without_data_does_not_run(source_model):
    with pytest.raises(RuntimeError) as error:
        create_workflow(source_model).run()
    assert "predict requires data and output" in str(error.value.__cause__)


def test_workflow_reads_dataset_dir(tmp_path, phantoms, source_model):
    workflow = create_workflow(source_model, dataset_dir=str(phantoms), split="test", output=str(tmp_path))
    assert workflow.check_properties() == []
    workflow.run()
    assert len(read_nifti_masks(tmp_path)) == 2


@pytest.mark.parametrize("key", ["dataset", "dataset_dir"])
def test_predict_refuses_unused_monai_property(tmp_path, phantoms, source_model, key):
    with pytest.raises(InputError, match=f"{key}: would have no effect"):
        clms_monai.predict(model=source_model, data=phantoms, output=tmp_path, **{key: "ignored"})


def test_directory_without_monai_properties_runs(tmp_path, phantoms, source_model):
    def remove_properties(inference):
        for item_id in ("bundle_root", "dataset", "dataset_dir"):
            del inference[item_id]
        del inference["evaluator"]["_disabled_"]
        inference.update(data=None, initialize=["$clms_monai.prepare_bundle('predict')"], run=["$@evaluator.run()"])

    model = copy_with_state(source_model, tmp_path / "model")
    edit_json(model / "configs/inference.json", remove_properties)
    options = {"data": str(phantoms), "split": "test"}
    config_file = str(model / "configs/inference.json")
    monai.bundle.run(config_file=config_file, logging_file=False, output=str(tmp_path / "stock"), **options)
    assert len(read_nifti_masks(tmp_path / "stock")) == 2
    assert read_nifti_masks(clms_monai.predict(model=model, output=tmp_path / "actual", **options)) == read_nifti_masks(
        tmp_path / "stock"
    )
