"""The operators' kernels. Each is a Python function that runs once, to emit its own machine code.

Most take (v, address, first, last). `v` is the emitter, `address` points to a struct of int64 arguments, and the call
does tasks [first, last). Each kernel says what a task is. Keyword arguments are compile-time constants. A struct is
generic, because it holds ints when a call is recorded and `Value`s inside the kernel. Strides are in bytes.
"""
