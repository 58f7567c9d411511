"""Third-party bundles and weights give stock MONAI's masks, and adapt."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from monai.bundle import ConfigParser
from monai.networks.nets import UNet
from PIL import Image

import clms_monai
from benchmarks.stock_bundles import INTENSITY_TRANSFORMS, create_inference_config, predict_stock_mask, write_bundle
from clms_monai import InputError, NotApplicableError
from clms_monai.cli import main
from clms_monai.data.cache import TensorCache
from clms_monai.engine.normalisation import normalise_intensities
from clms_monai.io import find_cases, read_label
from clms_monai.models.activations import ScanOutput
from clms_monai.networks.introspection import find_convolutions
from clms_monai.selection.validators import compute_class_dice
from clms_monai.workflows.scan_loading import ScanLoader
from tests.bundle.stored import read_description, rebuild_model
from tests.interop.zoo import SEGRESNET, THRESHOLD, UNET, image_step, pred_step
from tests.tiny_models import read_file_contents, read_model_record, read_nifti_masks, run_monai_bundle

Z_SCORE = image_step("Lambdad", func="$lambda x: (x - x.mean()) / x.std(correction=0)")
SHORT_RUN = {"steps": 1, "batch_size": 2, "judge": False, "report": False}


def create_softmax_config(network=UNET):
    return create_inference_config(
        dict(network), INTENSITY_TRANSFORMS["unet"], patch_size=[24, 24, 8], spacing=[5.0, 5.0, 5.0]
    )


def create_sigmoid_config():
    config = create_softmax_config({**SEGRESNET, "out_channels": 1})
    config["preprocessing"]["transforms"][-1] = Z_SCORE
    return config


def create_slice_config():
    config = create_softmax_config({**UNET, "spatial_dims": 2, "norm": "batch"})
    config["inferer"] = {"_target_": "SliceInferer", "roi_size": [16, 16], "spatial_dim": 0}
    return config


def create_whole_scan_config():
    """The network gets the whole scan in the file's axis order, and the transforms are an expression."""
    config = create_softmax_config()
    config["inferer"] = {"_target_": "SimpleInferer"}
    config["load"] = [image_step("LoadImaged", ensure_channel_first=True)]
    config["scale"] = [image_step("Lambdad", func="$lambda x: x / x.max() * 1000")]
    config["pad"] = [image_step("DivisiblePadd", k=2)]
    config["preprocessing"]["transforms"] = "$@load + @scale + @pad"
    del config["postprocessing"]["transforms"][0]
    return config


def create_anisotropic_config():
    """The window has three different sides, and a post-processing step reads the image."""
    strides = [1, [1, 2, 2], [3, 2, 2]]
    network = {"_target_": "DynUNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 3}
    network |= {"kernel_size": [3, 3, 3], "strides": strides, "upsample_kernel_size": strides[1:]}
    network |= {"filters": [4, 4, 4], "deep_supervision": True}
    config = create_softmax_config(network)
    config["inferer"]["roi_size"] = [9, 32, 8]
    config["postprocessing"]["transforms"].insert(0, pred_step("ResampleToMatchd", key_dst="image"))
    return config


def create_colour_image_config():
    config = create_softmax_config({**UNET, "spatial_dims": 2, "in_channels": 3})
    config["inferer"] = {"_target_": "SimpleInferer"}
    config["preprocessing"]["transforms"][2:4] = [image_step("Resized", spatial_size=[32, 24])]
    return config


def write_random_bundle(directory, config, channel_names=None):
    torch.manual_seed(0)
    network = ConfigParser(json.loads(json.dumps(config))).get_parsed_content("network_def")
    last_convolution = find_convolutions(network)[-1]
    default_names = ["background", "gland", "wall"]
    if last_convolution.out_channels == 1:
        # Centre the logits, so that the mask holds both classes.
        last_convolution.bias.data -= network(torch.randn(1, 1, 8, 8, 8)).median().item()
        default_names = ["gland"]
    return write_bundle(directory, config, network, channel_names or default_names)


def import_config(directory, config, channel_names=None):
    bundle = write_random_bundle(directory / "bundle", config, channel_names)
    return clms_monai.import_model(model=bundle, output=directory / "model")


@pytest.fixture(scope="module")
def scans(tmp_path_factory, phantoms):
    """Phantoms whose axes are stored in an unusual order."""
    directory = tmp_path_factory.mktemp("reoriented")
    for case in find_cases(phantoms, site="site_b")[:2]:
        nib.save(nib.load(case.images[0]).as_reoriented([[1, -1], [0, 1], [2, -1]]), directory / f"{case.id}.nii.gz")
    return directory


@pytest.fixture
def scan_path(scans):
    return scans / "phantom_b0.nii.gz"


@pytest.fixture(scope="module")
def imported_model(tmp_path_factory):
    return import_config(tmp_path_factory.mktemp("imported"), create_softmax_config())


@pytest.fixture(
    scope="module",
    params=[
        create_softmax_config,
        create_sigmoid_config,
        create_slice_config,
        create_whole_scan_config,
        create_anisotropic_config,
        create_colour_image_config,
    ],
)
def variant(request, tmp_path_factory, scans):
    """A bundle, the model directory that `clms import` makes of it, and a directory of scans that it takes."""
    directory = tmp_path_factory.mktemp("variant")
    if request.param is create_colour_image_config:
        scans = tmp_path_factory.mktemp("colour_images")
        pixels = np.random.default_rng(0).integers(0, 255, (9, 12, 3), np.uint8)
        Image.fromarray(pixels).resize((50, 40)).save(scans / "a.png")
    bundle = write_random_bundle(directory / "bundle", request.param())
    assert main(["import", f"--model={bundle}", f"--output={directory / 'model'}"]) == 0
    return bundle, directory / "model", scans


@pytest.fixture(scope="module")
def translated_adaptation(tmp_path_factory, imported_model, scans):
    """An adapted model directory whose newest state has a translator, and the model that was saved as that state."""
    results = []
    run_method = clms_monai.Adaptation._run_method

    def run_and_add_translator(self, *arguments):
        results.append(run_method(self, *arguments))
        results[0].model.translator = clms_monai.ToneTranslator(brightness=[0.3])
        return results[0]

    output = tmp_path_factory.mktemp("translated") / "model"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clms_monai.Adaptation, "_run_method", run_and_add_translator)
        clms_monai.adapt(model=imported_model, data=scans, site="new", output=output, **SHORT_RUN)
    return output, results[0].model


def test_masks_equal_stock_monais(tmp_path, variant):
    bundle, model, scans = variant
    clms_monai.predict(model=model, data=scans, output=tmp_path, probabilities=True)
    for scan_path in scans.iterdir():
        expected = predict_stock_mask(bundle, scan_path)
        assert len(expected.unique()) > 1
        assert torch.equal(read_label(tmp_path / scan_path.name, classes=2).as_tensor(), expected.byte())


def test_adapted_weights_fit_the_original_bundle(tmp_path, variant):
    bundle, model, scans = variant
    adapted_model = clms_monai.adapt(model=model, data=scans, output=tmp_path / "adapted", steps=2, judge=False)
    original_weights = torch.load(bundle / "models/model.pt")
    adapted_weights = torch.load(adapted_model / "models/model.pt")
    assert adapted_weights.keys() == original_weights.keys()
    assert not all(torch.equal(adapted_weights[key], original_weights[key]) for key in original_weights)


@pytest.mark.parametrize("has_inversion", [True, False])
def test_z_scoring_is_not_inverted_on_the_prediction(tmp_path, scan_path, has_inversion):
    config = create_sigmoid_config()
    inversion = config["postprocessing"]["transforms"][1]
    inversion["nearest_interp"] = not has_inversion
    del config["postprocessing"]["transforms"][3]
    expected = predict_stock_mask(write_random_bundle(tmp_path / "reference", config), scan_path)
    config["preprocessing"]["transforms"][-1] = INTENSITY_TRANSFORMS["unet"]  # equals Z_SCORE, but is invertible
    inversion["_disabled_"] = not has_inversion
    output = clms_monai.predict(model=import_config(tmp_path, config), data=scan_path, output=tmp_path / "masks")
    assert 0.1 < expected.mean() < 0.9
    assert (read_label(output / scan_path.name) == expected).float().mean() > 0.999


def test_model_directory_holds_no_path_of_the_bundles_author(imported_model):
    assert not any(
        b"/data/prostate" in text or b"/results" in text for text in read_file_contents(imported_model).values()
    )


def test_class_names_come_from_the_bundles_metadata(imported_model):
    assert read_model_record(imported_model)["classes"] == ["gland", "wall"]


@pytest.mark.slow
def test_moved_directory_runs_under_stock_monai(tmp_path, imported_model, scans):
    moved_model = shutil.copytree(imported_model, tmp_path / "moved")
    result = run_monai_bundle(
        "configs/inference.json", "--data", scans, "--output", tmp_path / "actual", cwd=moved_model
    )
    assert result.returncode == 0, result.stderr
    expected = clms_monai.predict(model=imported_model, data=scans, output=tmp_path / "expected")
    assert read_nifti_masks(tmp_path / "actual") == read_nifti_masks(expected)


def test_stored_state_equals_the_selected_model(translated_adaptation, scan_path):
    model_directory, selected_model = translated_adaptation
    image = selected_model.preprocess(clms_monai.read_image(scan_path)).image
    actual = clms_monai.load_model(model_directory).infer(image).probabilities
    torch.testing.assert_close(actual, selected_model.infer(image).probabilities, atol=1e-4, rtol=0)


def test_scan_that_resembles_no_adapted_site_gets_the_source_state(tmp_path, translated_adaptation, scan_path):
    (tmp_path / "scans").mkdir()
    shutil.copy(scan_path, tmp_path / "scans/known.nii.gz")
    noise = np.random.default_rng(0).exponential(size=(40, 40, 8)) ** 3
    nib.save(nib.Nifti1Image(noise, np.diag([5, 5, 5, 1])), tmp_path / "scans/noise.nii.gz")
    output = clms_monai.predict(model=translated_adaptation[0], data=tmp_path / "scans", output=tmp_path / "masks")
    states = pd.read_csv(output / "review.csv").set_index("case")["state"]
    assert states.to_dict() == {"known": "new", "noise": "source"}


def test_adapted_model_with_a_translator_exports(tmp_path, translated_adaptation):
    assert (clms_monai.export(model=translated_adaptation[0], output=tmp_path) / "model.onnx").exists()


def test_normalised_scan_gives_the_same_probabilities_where_the_inferer_pads(imported_model, scan_path):
    model = clms_monai.load_model(imported_model)
    scan = model.preprocess(clms_monai.read_image(scan_path))
    scan.image = scan.image[:, :20, :, :5]
    normalised_model, [[normalised_scan]] = normalise_intensities(model, [[scan]], TensorCache())
    assert normalised_scan.image.min() == pytest.approx(-1)
    actual = normalised_model.infer(normalised_scan.image).probabilities
    torch.testing.assert_close(actual, model.infer(scan.image).probabilities, atol=1e-4, rtol=0)


def test_labels_follow_the_bundles_own_resampling(imported_model, phantoms):
    model = clms_monai.load_model(imported_model)
    case = find_cases(phantoms)[0]
    (scan,) = ScanLoader(model).load_labelled([case])
    probabilities = torch.cat([scan.label * 0.98 + 0.01, torch.zeros(scan.label.shape)])
    restored_label = model.restore(scan, ScanOutput(model.spec, probabilities=probabilities)).labels
    assert compute_class_dice(read_label(case.label).as_tensor(), restored_label, 1, empty_value=0.0) > 0.85


@pytest.mark.parametrize(("method", "reason"), [("adami", "network is 3D"), ("adabn", "batch-norm statistics")])
def test_inapplicable_method_names_the_reason(tmp_path, imported_model, scans, method, reason):
    with pytest.raises(NotApplicableError, match=reason):
        clms_monai.adapt(model=imported_model, data=scans, output=tmp_path / "adapted", method=method)


@pytest.mark.parametrize("is_released_directory", [False, True])
@pytest.mark.parametrize(("batch_size", "expected"), [(None, 4), (1, 1), (3, 3)])
def test_batch_size_reaches_the_bundles_inferer(
    tmp_path, imported_model, scan_path, is_released_directory, batch_size, expected
):
    model = imported_model
    if is_released_directory:
        model = rebuild_model(read_description("format_3_imported_softmax"), tmp_path / "model")
    batch_sizes = []

    def record_batch_size(module, inputs):
        if isinstance(module, UNet):
            batch_sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_batch_size):
        clms_monai.predict(model=model, data=scan_path, output=tmp_path / "masks", batch_size=batch_size)
    assert max(batch_sizes) == expected


def test_file_list_bundle_gets_channels_first(tmp_path, scan_path):
    config = create_softmax_config({**UNET, "in_channels": 2})
    del config["preprocessing"]["transforms"][1]
    scan = nib.load(scan_path)
    second_path = tmp_path / "second.nii.gz"
    nib.save(nib.Nifti1Image(np.sqrt(np.abs(scan.get_fdata())), scan.affine), second_path)
    (tmp_path / "data.csv").write_text(f"case,image,image_2\na,{scan_path},{second_path}\n")
    model = import_config(tmp_path, config)
    output = clms_monai.predict(model=model, data=tmp_path / "data.csv", output=tmp_path / "masks")
    expected = predict_stock_mask(tmp_path / "bundle", [scan_path, second_path]).byte()
    assert torch.equal(read_label(output / "a.nii.gz").as_tensor(), expected)


def test_renumbered_masks_get_a_quality_score(tmp_path, scans):
    config = create_sigmoid_config()
    config["postprocessing"]["transforms"].append(pred_step("Lambdad", func="$lambda x: 255 * x"))
    output = clms_monai.predict(model=import_config(tmp_path, config), data=scans, output=tmp_path / "masks")
    assert pd.read_csv(output / "review.csv")["quality"].min() > 0.1
    assert {np.max(mask) for mask in read_nifti_masks(output).values()} == {1}


def test_2d_bundle_takes_manifest_tags_for_slices_larger_than_its_window(tmp_path, scans):
    data = tmp_path / "data.csv"
    pd.DataFrame({"image": list(scans.iterdir()), "tags": "gland: 2-5"}).to_csv(data, index=False)
    options = {"method": "adami", "priors": "400,200", **SHORT_RUN}
    model = import_config(tmp_path, create_slice_config())
    adapted_model = clms_monai.adapt(model=model, data=data, output=tmp_path / "adapted", **options)
    assert read_model_record(adapted_model)["sites"][-1]["settings"]["tags"] is True


def test_overlapping_sigmoid_channels_give_one_label_map(tmp_path, scan_path):
    config = create_softmax_config()
    config["preprocessing"]["transforms"][-1] = Z_SCORE
    config["postprocessing"]["transforms"][0] |= {"sigmoid": True, "softmax": False}
    config["postprocessing"]["transforms"][2:] = [THRESHOLD]
    model = import_config(tmp_path, config, ["a", "b", "c"])
    output = clms_monai.predict(model=model, data=scan_path, output=tmp_path / "masks")
    labels = clms_monai.read_image(output / scan_path.name)[0].as_tensor()
    channel_masks = predict_stock_mask(tmp_path / "bundle", scan_path).bool()
    assert torch.equal(labels > 0, channel_masks.any(0))
    assert all(channel_masks[index][labels == index + 1].all() for index in range(3))


def test_scripts_package_is_copied_to_adapted_models(tmp_path, scans):
    config = create_softmax_config()
    bundle = write_random_bundle(tmp_path / "bundle", config)
    config["network_def"]["_target_"] = "scripts.nets.Custom"
    (bundle / "configs" / "inference.json").write_text(json.dumps(config))
    (bundle / "scripts").mkdir()
    (bundle / "scripts" / "nets.py").write_text("from monai.networks.nets import UNet as Custom")
    model = clms_monai.import_model(model=bundle, output=tmp_path / "model")
    shutil.rmtree(bundle)
    adapted_model = clms_monai.adapt(model=model, data=scans, output=tmp_path / "adapted", steps=1, report=False)
    shutil.rmtree(model)
    assert len(read_nifti_masks(clms_monai.predict(model=adapted_model, data=scans, output=tmp_path / "masks"))) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["network_def"].update(channels=[4, 6]), "model.pt: does not fit"),
        (lambda config: config.pop("inferer"), "has no inferer"),
        (lambda config: config["inferer"].update(_target_="Nothing"), "inferer cannot be built"),
        (lambda config: config["inferer"].update(cache="@dataset_dir"), "depends on /data/prostate"),
        (lambda config: config["network_def"].update(out_channels=2), "distinct class names"),
    ],
)
def test_unusable_bundle_is_rejected(tmp_path, change, message):
    config = create_softmax_config()
    bundle = write_random_bundle(tmp_path / "bundle", config)
    change(config)
    (bundle / "configs" / "inference.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        clms_monai.import_model(model=bundle, output=tmp_path / "model")
    assert not (tmp_path / "model").exists()
