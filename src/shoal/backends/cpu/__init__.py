"""The CPU back end. A token's logits depend on the model and its prefix alone; docs/architecture.md has the rules."""

# Within one version, a model and a prefix give the same logits in every lowering that has a fused multiply-add.
# Raise it after any change to what a kernel computes. The tests check that against tests/expected/bits.json.
NUMERICS_VERSION = 5
