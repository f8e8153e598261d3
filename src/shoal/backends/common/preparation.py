"""MOVED"""

from shoal.backends.runtime import Requirements as Preparation
