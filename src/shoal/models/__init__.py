"""Models as data, the code that builds them from checkpoints, and the one forward pass that runs them."""
