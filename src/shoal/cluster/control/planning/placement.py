"""MOVED"""

from shoal.cluster.control.placement import Split as Split
