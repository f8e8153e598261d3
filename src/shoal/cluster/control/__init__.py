"""The control plane: Ray, discovery, membership and placement."""
