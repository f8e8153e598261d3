"""MOVED"""

from shoal.backends.cpu.threads import ThreadPool as ThreadPool
