"""MOVED"""

from shoal.backends.cpu.threads import KernelCall as KernelCall
