"""Losses, as standalone `torch.nn.Module`s.

Shapes are written (B, C, *spatial), where `spatial` is (H, W) or (H, W, D) and D is the slice axis. K is the number
of foreground classes. Logits have one sigmoid channel (K = 1), or K + 1 softmax channels with the background first.
"""
