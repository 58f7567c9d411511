"""Custom methods that run one step without training."""

import torch

from clms_monai import NotApplicableError
from clms_monai.methods.base import Method, Requirements, Stage, Update


class NoopMethod(Method):
    def stages(self, context):
        self.model = context.initial_model
        return [Stage("noop", 1, lambda rng, step: {})]

    def result(self):
        return self.model


class LabelMethod(NoopMethod):
    requirements = Requirements(labels="required")


class TagMethod(NoopMethod):
    requirements = Requirements(tags=True)


class SourceMethod(NoopMethod):
    requirements = Requirements(source=True)


class PartsMethod(NoopMethod):
    requirements = Requirements(parts=True)


class AuxiliaryMethod(NoopMethod):
    requirements = Requirements(auxiliary=True)


class InapplicableMethod(NoopMethod):
    def stages(self, context):
        raise NotApplicableError("It needs <b>batch norm</b>.")


class FailingMethod(NoopMethod):
    def stages(self, context):
        raise KeyError("a bug")


class DivergingMethod(NoopMethod):
    def stages(self, context):
        self.model = context.initial_model
        weight = next(self.model.parameters())
        update = Update(torch.optim.SGD([weight], lr=1), lambda batch: {"loss": weight.sum() * torch.nan})
        return [Stage("diverging", 1, lambda rng, step: {"image": torch.zeros(1)}, [update])]
