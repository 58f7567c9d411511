"""Segmenters and image generators, as plain `torch.nn.Module`s."""
