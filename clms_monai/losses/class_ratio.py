"""The divergence of each sample's class proportions from a prior (Bateson et al. 2020, 2022)."""

from torch import Tensor, nn

from clms_monai.transforms.class_maps import prepend_background, to_class_logits

_EPSILON = 1e-10  # determines the loss for a class with a prior of 0, so it is a hyperparameter of the method


class ClassRatioLoss(nn.Module):
    """KL(predicted ‖ prior), or KL(prior ‖ predicted) if `reverse`."""

    def __init__(self, *, reverse: bool = False) -> None:
        super().__init__()
        self.reverse = reverse

    def forward(self, logits: Tensor, prior: Tensor) -> Tensor:
        """Return the scalar loss of `logits` (B, C, *spatial). `prior` (B, K) is each class's fraction of a sample."""
        predicted = to_class_logits(logits).softmax(1).flatten(2).mean(2)
        expected = prepend_background(prior)
        if self.reverse:
            return _compute_kl_divergence(expected, predicted)
        return _compute_kl_divergence(predicted, expected)


def _compute_kl_divergence(p: Tensor, q: Tensor) -> Tensor:
    return (p * ((p + _EPSILON).log() - (q + _EPSILON).log())).sum(1).mean()
