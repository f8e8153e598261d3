"""MOVED"""

from shoal.backends.cpu.bandwidth import memory_bandwidth as memory_bandwidth
from shoal.backends.cpu.bandwidth import read_memory as read_memory
