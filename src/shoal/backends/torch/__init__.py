"""PyTorch, for NVIDIA's and AMD's GPUs."""
