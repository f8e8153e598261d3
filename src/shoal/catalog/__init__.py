"""The models on this machine and on the hub: listing them, and downloading them."""
