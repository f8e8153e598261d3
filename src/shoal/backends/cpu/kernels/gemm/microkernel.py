"""MOVED"""

from shoal.backends.cpu.kernels.microkernel import multiply_panel_pair as multiply_panel_pair
