"""What a model is: its shape, its tensors and the one forward function."""
