import pytest
import torch
from torch import nn

from clms_monai.methods.teachers import AveragedTeacher


def test_teacher_averages_parameters_and_buffers_with_separate_decays():
    student = nn.BatchNorm1d(1)
    teacher = AveragedTeacher(student)
    student.weight.data = torch.tensor([3.0])
    student.running_mean = torch.tensor([4.0])
    teacher.update_ema(student, 0.75, buffer_decay=0.0)
    assert [teacher.model.weight.item(), teacher.model.running_mean.item()] == pytest.approx([1.5, 4], rel=1e-4)
