"""MLX, for Apple silicon."""
