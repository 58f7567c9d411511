"""Validation that reads only headers, and so can precede any long computation."""

from collections.abc import Collection, Sequence

from clms_monai.errors import InputError
from clms_monai.io.cases import Case
from clms_monai.io.geometry import compute_alignment
from clms_monai.io.images import open_case
from clms_monai.io.labels import open_label
from clms_monai.io.validation import collect_problems, raise_problems


def check_cases(cases: Sequence[Case], *, labels: bool, may_lack_labels: Collection[str] = ()) -> None:
    """Raise one InputError that lists every missing file, exceeded limit and geometry error.

    If `labels` is true, every case whose id is not in `may_lack_labels` needs a label on its scan's grid.
    Otherwise no label is opened.
    """
    problems: list[str] = []
    for case in cases:
        grid = None
        with collect_problems(problems, case.id):
            first_image, *other_images = open_case(case)
            grid = first_image.grid
            for other_image in other_images:
                compute_alignment(other_image, grid)
        if labels and (case.label or case.id not in may_lack_labels):
            with collect_problems(problems, case.id):
                if case.label is None:
                    raise InputError("has no label. Name one in the manifest's label column.")
                label = open_label(case.label, grid)
                compute_alignment(label, grid or label.grid)
    raise_problems(problems)
