"""MOVED"""

from shoal.cluster.data.disk_tier import DiskCachedExecutors as WithDiskTiers
