"""The MONAI Label server of `clms serve`. Only `app` and `routes` import MONAI Label or FastAPI."""
