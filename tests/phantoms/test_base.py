import numpy as np
import pandas as pd

from clms_monai.phantoms import colon
from clms_monai.phantoms.base import map_tissue_properties


def test_later_tissue_masks_overwrite_earlier_ones():
    masks = {"fat": np.array([False, True, True]), "bone": np.array([False, False, True])}
    properties = map_tissue_properties({"air": (0, 10), "fat": (1, 11), "bone": (2, 12)}, masks, (3,))
    assert properties.tolist() == [[0, 1, 2], [10, 11, 12]]


def test_last_quarter_of_each_site_is_the_test_split(tmp_path):
    manifest = pd.read_csv(colon.PHANTOMS.write(tmp_path, case_count=4, shape=(8, 8)))
    assert manifest.loc[manifest["split"] == "test", "case"].tolist() == ["phantom_a3", "phantom_b3"]
