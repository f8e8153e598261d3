"""The layout in which the CPU and a CUDA card both hold matrices, and the repacking into it."""
