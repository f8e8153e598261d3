"""MOVED"""

from shoal.backends.disk.folder import cache_folder as cache_folder
from shoal.backends.disk.salt import arithmetic_of as arithmetic_of
