"""The operators for eager runtimes (MLX and PyTorch), written once over the few primitives that differ."""
