"""Writes the shipped bundles."""

from bundles.template.generate import render_bundles

for path, text in render_bundles().items():
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")
