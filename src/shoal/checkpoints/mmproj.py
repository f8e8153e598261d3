"""MOVED"""

from shoal.checkpoints.gguf_file import find_mmproj as find
