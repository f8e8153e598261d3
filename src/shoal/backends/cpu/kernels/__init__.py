"""The kernels. Each is a Python function that runs once, to write its own machine code."""
