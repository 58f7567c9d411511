import pytest
import torch

from clms_monai import Judge
from clms_monai.data.sampler import PatchSampler
from clms_monai.data.scan import Scan
from clms_monai.selection.judge import select_validation_samples
from tests.methods.factories import CPU, create_model, create_scans


@pytest.mark.parametrize(
    ("stability", "plausibility", "accepted"), [(0.86, 0.43, False), (0.7, 0.43, True), (0.99, 0.01, True)]
)
def test_size_gain_alone_is_accepted_only_if_the_unadapted_size_is_implausible(stability, plausibility, accepted):
    unadapted = {"score": stability * plausibility, "stability": stability, "plausibility": plausibility}
    assert (Judge().get_rejection_reason(unadapted, {"score": 0.75, "stability": 0.75}) is None) == accepted


def test_reused_judge_scores_the_new_data():
    model = create_model()

    def score_scans(judge, seed):
        sampler = PatchSampler(create_scans(seed=seed), patch_size=model.spec.patch_size, device=CPU)
        return judge.create_validator(model, sampler, max_windows=8, use_labels=False).score(model)

    judge = Judge()
    first_scores = score_scans(judge, 0)
    assert score_scans(judge, 1) == score_scans(Judge(), 1) != first_scores


@pytest.mark.parametrize("corrected_index", [0, 1, 100, 199])
def test_one_correction_among_many_images_is_always_selected(corrected_index):
    scans = [Scan(str(index), torch.zeros(1, 4, 4, 1)) for index in range(200)]
    scans[corrected_index].label = torch.ones(1, 4, 4, 1)
    samples = select_validation_samples(PatchSampler(scans, patch_size=(4, 4), device=CPU), 40, use_labels=True)
    assert [scan.case for scan in samples if scan.label is not None] == [str(corrected_index)]


def test_label_free_validator_receives_no_labels():
    sampler = PatchSampler(create_scans(), patch_size=(32, 32), device=CPU)
    assert [scan.label for scan in select_validation_samples(sampler, 40, use_labels=False)] == [None, None]
