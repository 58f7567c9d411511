"""The training loop and its handlers."""
