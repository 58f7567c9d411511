"""Devices and precision, torch.distributed, hashing and the memory allocator."""
