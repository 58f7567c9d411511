"""The template and task table from which the shipped bundles are generated: `python -m bundles.template`."""
