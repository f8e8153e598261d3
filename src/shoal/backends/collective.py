"""MOVED"""

from shoal.backends.contract import Collective as Collective
from shoal.backends.contract import GatherAttempt as GatherAttempt
