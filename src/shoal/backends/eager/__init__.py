"""The stage that MLX and PyTorch share. Its operators are written once, over the few primitives that differ."""
