"""MOVED"""

from shoal.checkpoints.checkpoint import files_digest as digest
from shoal.checkpoints.checkpoint import tensor_stamp as stamp
