"""Matrix multiplication: quantising activations, unpacking weights, the microkernel, and the kernels that call it."""
