"""MOVED"""

from shoal.cluster.control.planner import Offer as Offer
from shoal.cluster.control.planner import Planner as Planner
