"""What `shoal doctor` checks and measures with the kernels."""
