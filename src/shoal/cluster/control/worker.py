"""MOVED"""

from shoal.cluster.control.start import run_worker as run_worker
