"""MOVED"""

from shoal.backends.cpu import NUMERICS_VERSION as NUMERICS_VERSION
