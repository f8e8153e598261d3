"""Names the arithmetic of the kernels."""

# Within one version, a model and a prefix give the same logits in every lowering with a fused multiply-add.
# It rises with any change to what a kernel computes, and tests/expected/bits.json holds it to that.
NUMERICS_VERSION = 3
