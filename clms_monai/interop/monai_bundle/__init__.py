"""Third-party MONAI bundles."""
