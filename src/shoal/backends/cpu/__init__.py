"""The CPU back end. A token's logits depend on the model and its prefix alone; docs/architecture.md has the rules."""
