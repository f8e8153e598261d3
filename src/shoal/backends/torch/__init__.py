"""PyTorch, for NVIDIA GPUs."""
