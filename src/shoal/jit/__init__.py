"""Turns Python functions into machine code for the host, through LLVM."""
