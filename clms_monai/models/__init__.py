"""A segmentation model: networks, their specification, and everything between a scan and its label map."""
