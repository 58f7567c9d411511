"""Generated data for the demo and the tests. Each task's module defines its data set as `PHANTOMS`."""

PHANTOM_MODULES = {"prostate": "pelvis", "polyp": "colon", "fundus": "retina", "spine": "spine", "cardiac": "heart"}
