"""What `shoal run` reads and shows."""
