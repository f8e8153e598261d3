"""MOVED"""

from shoal.cluster.control.costs import Link as Link
from shoal.cluster.control.costs import Network as Network
from shoal.cluster.control.costs import NodeSpeed as Speed
