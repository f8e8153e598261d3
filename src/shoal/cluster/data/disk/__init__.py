"""The disk cache on a cluster. Each node keeps the bytes of its own layers or share, and the head only an index."""
