"""MOVED"""

from shoal.cluster.data.transfer import make_paths_portable as make_paths_portable
