"""MONAI dictionary transforms from a file to the network's grid and back, and batch augmentation."""
