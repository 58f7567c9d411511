from dataclasses import dataclass, field

import torch

import clms_monai


def test_fine_tuning_subclass_registers_a_module_field():
    @dataclass(kw_only=True, eq=False)
    class WithProjection(clms_monai.FineTuning):
        projection: torch.nn.Module = field(default_factory=lambda: torch.nn.Linear(2, 2))

    assert set(WithProjection().state_dict()) == {"projection.weight", "projection.bias"}
